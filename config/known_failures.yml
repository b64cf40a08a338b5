# Failures that somebody has already looked at, for each platform. Triage shows the reason beside them.
# They never change a conclusion.
#
# cuda:
#   - test: test/test_nn.py::TestNN::test_conv_*   # A case or a file; * stands for anything.
#     reason: Fails with this cuDNN release; reported upstream.
#     message: CUDNN_STATUS   # Optional: only when the failure says this.
cuda: []
rocm: []
cpu: []
