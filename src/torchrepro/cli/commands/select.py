"""The `select` command: list each category's tests, and store them as plans for a workflow's shards."""

import json
from typing import Any

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.config.categories import requested_categories
from torchrepro.images.stored import NoImage
from torchrepro.images.under_test import ImageUnderTest, dry_run_image, image_under_test
from torchrepro.model.record import UNKNOWN_COMMIT, ImageIdentity
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.selection.tiers import Selection
from torchrepro.store.runs import RunStore
from torchrepro.testing.fresh import FreshJob
from torchrepro.testing.select import UNCHECKED, choose, delta_of, tier_of
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def _image(context: Context, terminal: Terminal, is_of_a_tree: bool) -> ImageUnderTest:
    """Return the commit's image, or a placeholder if it has none. Test names then go unchecked."""
    if is_of_a_tree:
        return ImageUnderTest(ImageIdentity(ref=""), UNKNOWN_COMMIT)
    try:
        return dry_run_image(context) if context.options.dry_run else image_under_test(context)
    except NoImage as missing:
        if context.options.image or context.options.push:
            raise
        terminal.warn(missing.cause)
        return dry_run_image(context)


def _line(selection: Selection, test: str) -> str:
    keyword = f' -k "{selection.keywords[test]}"' if test in selection.keywords else ""
    return first_line(f"{test}{keyword}" + (f"  ({selection.reasons[test]})" if selection.reasons else ""), 2000)


def run(context: Context, terminal: Terminal, jobs: JobOptions, options: PlanOptions) -> Result:
    categories = [jobs.category] if jobs.category else requested_categories(context.config, jobs.categories)
    shards = {category: jobs.shards or context.config.category(category).shards for category in categories}
    if context.options.push:
        context.registry_to_push_to()
    image = _image(context, terminal, options.delta.tree is not None)
    if not image.identity.id:
        terminal.say(UNCHECKED)
    chosen = {category: choose(context, image, category, options) for category in categories}
    plans = {}
    for category, selection in chosen.items():
        terminal.show(f"{category}: {plural(len(selection.tests), 'file')}", style="bold")
        terminal.write(
            terminal.wrapped("".join(f"  {_line(selection, test)}\n" for test in selection.tests), hanging=4)
        )
        if image.identity.id:
            plan = FreshJob(context, category, options, RunOptions()).store_plan(image, selection, shards[category])
            if context.options.push:
                RunStore(context).publish(plan)
            count = max(1, min(shards[category], len(plan.record.estimates)))
            plans[category] = {"id": plan.record.id, "shards": [f"{n + 1}/{count}" for n in range(count)]}
    set_outputs(plans=json.dumps(plans))
    document: dict[str, Any] = {
        "platform": context.config.name,
        "sha": image.sha,
        "tier": tier_of(context, options),
        "checked": bool(image.identity.id),
        "categories": {category: list(selection.tests) for category, selection in chosen.items()},
        "unknown": sorted({test for selection in chosen.values() for test in selection.unknown}),
        "plans": plans,
    }
    if tier_of(context, options) == "delta":
        delta = delta_of(context, image, options)
        document |= {"base": delta.base, "changed": delta.changed, "ranked": delta.ranked, "notes": delta.notes}
        for key in ("reasons", "keywords", "left_out"):
            document[key] = {category: getattr(selection, key) for category, selection in chosen.items()}
    return Result(0, document)
