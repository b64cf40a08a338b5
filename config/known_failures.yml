# Failures that somebody has already looked at, for each platform. Triage shows the reason beside them, and
# --allow-known exits 0 when a run has no others. They never change a conclusion.
#
# cuda:
#   - test: test/test_nn.py::TestNN::test_conv_*   # A case or a file; * stands for anything.
#     reason: Fails with this cuDNN release; reported upstream.
#     message: CUDNN_STATUS   # Optional: only when the failure says this.
#     issue: https://github.com/pytorch/pytorch/issues/12345   # Optional.
#     expires: 2027-01-31   # Optional: the last day on which the entry counts.
cuda: []
rocm: []
cpu: []
