from xnnlower.serialization.program import Delegate, DelegateCall, KernelCall, Method, Program
from xnnlower.serialization.requirements import requirements_of


def needs(*instructions, methods=()):
    others = {name: Method(name, (), (), (), ()) for name in methods}
    return requirements_of(Program({"forward": Method("forward", (), (), (), instructions), **others}, {}))


def test_language_model():
    found = needs(KernelCall("llama::custom_sdpa.out", ()), methods=["get_max_seq_len"])
    assert (found.ios, found.arm_cpu) == (["executorch", "executorch_llm", "kernels_llm"], "armv8.2")


def test_other_backends_and_kernels():
    calls = [DelegateCall(Delegate(name, memoryview(b"")), ()) for name in ("CoreMLBackend", "VulkanBackend", "Mine")]
    found = needs(*calls, KernelCall("mine::blur.out", ()), KernelCall("executorch_prim::et_view.default", ()))
    assert (found.android, found.ios) == (["org.pytorch:executorch-android-vulkan"], ["executorch", "backend_coreml"])
    assert found.other_backends == ["CoreMLBackend", "Mine", "VulkanBackend"]
    assert (found.own_kernels, found.arm_cpu) == (["mine::blur.out"], "armv8")
