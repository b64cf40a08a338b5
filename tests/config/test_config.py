import re

import pytest

from torchrepro.config.loader import DATA_ROOT, load_config
from torchrepro.images.labels import moving_tags
from torchrepro.selection.tiers import categories_of, select_tier
from torchrepro.util.errors import UsageError

PLATFORMS = [path.stem for path in (DATA_ROOT / "config/platforms").glob("[!_]*.yml")]


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "platforms").mkdir(exist_ok=True)
        (tmp_path / "platforms/mine.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config("mine", tmp_path)

    return load


@pytest.mark.parametrize("name", PLATFORMS)
def test_every_shipped_platform_loads_and_has_its_files(name):
    config = load_config(name)
    assert config.platform.engine == "host" or config.docker_file(config.platform.toolchain.dockerfile).is_file()
    assert all(category.critical and category.sanity for category in config.suite.categories.values())


def test_another_build_command_does_not_inherit_the_incremental_one(load):
    assert load("extends: cuda\nbuild: {max_jobs: 2}").platform.build.incremental
    assert load("extends: cuda\nbuild: {command: [make]}").platform.build.incremental == ()
    assert load("extends: cuda\nbuild: {command: [make], incremental: [ninja]}").platform.build.incremental == (
        "ninja",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(load, encoding):
    text = "extends: cuda\r\ntoolchain:\r\n  args: {PYTHON_VERSION: 3.10, A: 007, B: no, C: 1e3}\r\nenv:\r\n"
    args = load(text.encode(encoding)).platform.toolchain.args
    assert [args[name] for name in ("PYTHON_VERSION", "A", "B", "C", "RHEL_VERSION")] == [
        "3.10",
        "007",
        "no",
        "1e3",
        "9.6",
    ]


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("limits:\n  shmm: 1g", ["mine.yml:3: limits: unknown key 'shmm'", "Did you mean 'shm'?"]),
        ("limits: {shm: lots}", ["limits.shm: 'lots' is not valid", "such as 16g"]),
        ("limits: [1]", ["limits: expected keys with values, found a list"]),
        ("build: {max_jobs: 0}", ["build.max_jobs", "1 or more"]),
        ("build: {command: make all}", ["build.command: expected a list"]),
        ("env: {A-B: 1}", ["'A-B' is not valid", "variable name"]),
        ("gpu: {vendor: nvidai}", ["Did you mean 'nvidia'?"]),
        ("categories: {spgu: {timeout: 1h}}", ["no category 'spgu'", "Did you mean 'sgpu'?"]),
        ("categories: {sgpu: {min_gpus: 2}}", ["min_gpus is above max_gpus"]),
        ("suite: pytorhc", ["mine.yml: there is no suite", "Did you mean 'pytorch'?"]),
        ("image: {tag: latest}", ["image.tag", "{sha}"]),
        ("toolchain: {context: [../secrets]}", ["without '..'"]),
        ("may_run_nothing: {test_nn: }", ["a reason"]),
        ("registry: quay.io/team/torch:latest", ["without a tag", "or none"]),
        ("nightly_tier: critcal", ["Did you mean 'critical'?"]),
        ("default_categories: cpu,spgu", ["no category 'spgu'"]),
        ("default_categories: build-only", ["needs a category", "--categories build-only"]),
        ("env: {}\nenv: {}", ["appears twice"]),
        ("env:\n\tA: 1", ["mine.yml:3: not valid YAML"]),
        ("env:\n  A:\xa01\n  B: 2", ["mine.yml:", "no-break space"]),
        ("env: " + "[" * 5000, ["mine.yml"]),
        ("#" * 2**20, ["larger than 1 MiB"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, text, messages):
    with pytest.raises(UsageError) as raised:
        load(f"extends: cuda\n{text}\n")
    assert all(message in str(raised.value) for message in messages), str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"), [("extends: mine", "leads back"), ("", "missing required"), (b"\xff\0\1", "UTF-8")]
)
def test_a_file_that_cannot_stand(load, content, message):
    with pytest.raises(UsageError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("test", "categories"),
    [
        ("test_serialization_utils", ["cpu"]),
        ("test_ops", ["cpu", "sgpu"]),
        ("test_overrides", ["sgpu"]),
        ("dynamo/test_hooks", ["inductor"]),
        ("distributed/test_store", ["mgpu"]),
        ("onnx/test_onnx_opset", []),
        ("optim/test_lrscheduler", []),
        ("optim/test_stateless", ["cpu"]),
        ("profiler/test_cuspy", ["sgpu"]),
        ("nn/attention/test_fa4", ["cpu", "sgpu"]),
    ],
)
def test_the_rules_sort_real_tests(test, categories):
    assert categories_of(test, load_config("cuda").suite) == categories


def test_a_file_that_upstream_adds_is_left_out_only_where_none_could_run():
    never = load_config("cuda").suite.never
    assert [name for name in never if "*" in name and not re.search("drops it without|an Intel GPU", never[name])] == []


def test_the_critical_lists_are_the_specified_ones():
    suite = load_config("cuda").suite
    lists = {name: " ".join(select_tier("critical", name, suite, None).tests) for name in suite.categories}
    assert lists == {
        "cpu": "test_torch test_autograd test_linalg test_sparse test_unary_ufuncs test_binary_ufuncs",
        "inductor": "inductor/test_torchinductor inductor/test_cpu_repro",
        "sgpu": "test_nn test_torch test_cuda test_ops test_unary_ufuncs test_binary_ufuncs test_autograd",
        "mgpu": "distributed/test_c10d_common distributed/test_c10d_nccl distributed/test_distributed_spawn",
    }


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_files_whose_cases_need_a_gpu_get_one(platform):
    suite = load_config(platform).suite
    inductor = "torchinductor_opinfo_properties deterministic native_matmul mix_order_reduction user_streams"
    inductor += " nested_reduction analysis fxir_backend inductor_annotations benchmarking"
    tests = [f"inductor/test_{name}" for name in inductor.split()]
    tests += ["profiler/test_cupti_monitor", "dynamo/test_compiler_bisector", "dynamo/test_callback", "test_jit"]
    assert [test for test in tests if "sgpu" not in categories_of(test, suite)] == []
    assert "inductor" in categories_of("dynamo/test_callback", suite)
    assert suite.known_durations[tests[0]] == 85 * 60


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("registry", "none", None),
        ("registry", "localhost:5000/team/torch", "localhost:5000/team/torch"),
        ("nightly_tier", "smoke", "sanity"),
        ("nightly_tier", "all", "full"),
        ("nightly_tier", "delta", "delta"),
        ("default_categories", "cpu, sgpu,cpu", ("cpu", "sgpu")),
        ("default_categories", "mgpu", ("mgpu",)),
        ("default_categories", "all", ()),
        ("default_categories", "[all]", ()),
        ("disabled_tests", "none", "none"),
        ("engine", "host", "host"),
    ],
)
def test_a_key_takes_what_its_option_takes(load, key, text, value):
    assert getattr(load(f"extends: cuda\n{key}: {text}\n").platform, key) == value


@pytest.mark.parametrize("name", ["build", "sanity", "all", "build-only"])
def test_a_category_cannot_have_a_name_that_means_something_else(load, tmp_path, name):
    with pytest.raises(UsageError, match=f"(?s)mine.yml:2: categories: '{name}' is not valid.*Rename"):
        load(f"extends: cuda\ncategories: {{{name}: {{timeout: 1h}}}}")
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites/own.yml").write_text(f"categories:\n  {name}: {{critical: [test_nn]}}")
    with pytest.raises(UsageError, match=f"(?s)own.yml:2: categories: '{name}' is not valid.*Rename"):
        load("extends: sample\nsuite: own")


def test_old_tags_belong_to_the_tag_that_replaced_them(tmp_path):
    (tmp_path / "platforms").mkdir()
    (tmp_path / "platforms/mine.yml").write_text('{extends: cpu, image: {tag: "mine_{sha7}"}}')
    prefix = "rhel9_6_pytorch_nightly_main_gitaaaaaaa"
    assert moving_tags(load_config("cpu"), "a" * 40) == [f"{prefix}_cpu", f"{prefix}_cpu_experimental"]
    assert moving_tags(load_config("mine", tmp_path), "a" * 40) == ["mine_aaaaaaa"]
