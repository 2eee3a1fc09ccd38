"""The XNNPACK library that ships in the executorch wheel, and the part of its C API that we call."""

import functools
import hashlib
import importlib.util
from pathlib import Path
from typing import Any

import cffi

from xnnlower.runtime.errors import LibraryError
from xnnlower.serialization.errors import FormatError

ffi = cffi.FFI()

_FILE_NAMES = ("libexecutorch_backend_xnnpack.so", "libexecutorch_backend_xnnpack.dylib")

_OUT_OF_MEMORY = 6
_STATUS_NAMES = {
    1: "uninitialized",
    2: "invalid parameter",
    3: "invalid state",
    4: "unsupported parameter",
    5: "unsupported hardware",
}

# Handles are opaque pointers, enums are ints, and each function that returns an int returns a status.
_DECLARATIONS = """
typedef uint32_t u32;
typedef struct { u32 id; void* data; } external_value;

int xnn_initialize(void* allocator);
void* pthreadpool_create(size_t threads);
void pthreadpool_destroy(void* pool);

int xnn_create_subgraph(u32 external_count, u32 flags, void** out);
int xnn_delete_subgraph(void* subgraph);

int xnn_define_tensor_value(
    void*, int type, size_t rank, size_t* dims, void* data, u32 external_id, u32 flags, u32* id);
int xnn_define_quantized_tensor_value(
    void*, int type, int32_t zero_point, float scale,
    size_t rank, size_t* dims, void* data, u32 external_id, u32 flags, u32* id);
int xnn_define_channelwise_quantized_tensor_value_v2(
    void*, int type, int32_t zero_point, void* scales,
    size_t rank, size_t channel_dim, size_t* dims, void* data, u32 external_id, u32 flags, u32* id);
int xnn_define_blockwise_quantized_tensor_value(
    void*, int type, int32_t zero_point, void* scales,
    size_t rank, size_t channel_dim, size_t block_size, size_t* dims, void* data, u32 external_id, u32 flags, u32* id);
int xnn_define_dynamically_quantized_tensor_value(
    void*, int type, size_t rank, size_t nonbatch_dims, size_t* dims, u32 external_id, u32 flags, u32* id);

int xnn_define_unary(void*, int operation, float* params, u32 in, u32 out, u32 flags);
int xnn_define_binary(void*, int operation, double* bounds, u32 left, u32 right, u32 out, u32 flags);
int xnn_define_convert(void*, u32 in, u32 out, u32 flags);
int xnn_define_copy(void*, u32 in, u32 out, u32 flags);
int xnn_define_softmax(void*, u32 in, u32 out, u32 flags);
int xnn_define_batch_matrix_multiply(void*, u32 left, u32 right, u32 out, u32 flags);
int xnn_define_fully_connected(void*, float low, float high, u32 in, u32 filter, u32 bias, u32 out, u32 flags);
int xnn_define_convolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left,
    u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w, u32 dilation_h, u32 dilation_w,
    u32 groups, size_t group_in, size_t group_out,
    float low, float high, u32 in, u32 filter, u32 bias, u32 out, u32 flags);
int xnn_define_depthwise_convolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left,
    u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w, u32 dilation_h, u32 dilation_w,
    u32 multiplier, size_t channels,
    float low, float high, u32 in, u32 filter, u32 bias, u32 out, u32 flags);
int xnn_define_deconvolution_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 adjustment_h, u32 adjustment_w,
    u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w, u32 dilation_h, u32 dilation_w,
    u32 groups, size_t group_in, size_t group_out,
    float low, float high, u32 in, u32 filter, u32 bias, u32 out, u32 flags);
int xnn_define_max_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left,
    u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w, u32 dilation_h, u32 dilation_w,
    float low, float high, u32 in, u32 out, u32 flags);
int xnn_define_average_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w, u32 stride_h, u32 stride_w,
    float low, float high, u32 in, u32 out, u32 flags);
int xnn_define_argmax_pooling_2d(
    void*, u32 top, u32 right, u32 bottom, u32 left, u32 kernel_h, u32 kernel_w,
    u32 in, u32 values, u32 indices, u32 flags);
int xnn_define_global_average_pooling_2d(void*, float low, float high, u32 in, u32 out, u32 flags);
int xnn_define_static_resize_bilinear_2d(void*, size_t height, size_t width, u32 in, u32 out, u32 flags);
int xnn_define_static_constant_pad(void*, size_t* before, size_t* after, float value, u32 in, u32 out, u32 flags);
int xnn_define_static_transpose(void*, size_t rank, size_t* perm, u32 in, u32 out, u32 flags);
int xnn_define_static_reshape(void*, size_t rank, size_t* shape, u32 in, u32 out, u32 flags);
int xnn_define_static_slice(void*, size_t rank, size_t* offsets, size_t* sizes, u32 in, u32 out, u32 flags);
int xnn_define_concatenate(void*, int32_t axis, size_t count, u32* ins, u32 out, u32 flags);

int xnn_create_runtime_v4(void* subgraph, void* weights_cache, void* workspace, void* pool, u32 flags, void** out);
int xnn_reshape_external_value(void* runtime, u32 id, size_t rank, size_t* dims);
int xnn_reshape_runtime(void* runtime);
int xnn_get_external_value_shape(void* runtime, u32 id, size_t* rank, size_t* dims);
int xnn_setup_runtime_v2(void* runtime, size_t count, external_value* values);
int xnn_invoke_runtime(void* runtime);
int xnn_get_runtime_profiling_info(void* runtime, int what, size_t size, void* buffer, size_t* needed);
int xnn_delete_runtime(void* runtime);
"""
# In executorch::extension::threadpool: get_threadpool(), get_pthreadpool() and ThreadPool::get_thread_count().
SHARED_POOL = "_ZN10executorch9extension10threadpool14get_threadpoolEv"
SHARED_POOL_HANDLE = "_ZN10executorch9extension10threadpool15get_pthreadpoolEv"
SHARED_POOL_SIZE = "_ZNK10executorch9extension10threadpool10ThreadPool16get_thread_countEv"
ffi.cdef(
    _DECLARATIONS + f"void* {SHARED_POOL}(void); void* {SHARED_POOL_HANDLE}(void); size_t {SHARED_POOL_SIZE}(void*);"
)


@functools.cache
def xnnpack() -> Any:
    """The initialized library. Raises LibraryError."""
    path = _find_library()
    try:
        library: Any = ffi.dlopen(str(path))
        status = library.xnn_initialize(ffi.NULL)
    except (OSError, AttributeError) as error:
        raise LibraryError(f"the XNNPACK library at {path} can't be loaded: {error}") from None
    if status:
        raise LibraryError(f"XNNPACK does not start on this machine: {_STATUS_NAMES.get(status, status)}")
    return library


def build_id() -> str:
    """Identifies this build of XNNPACK, so that measurements from another build are not reused."""
    # XNNPACK's own build identifier covers only the kernels' sources, and not the compiler or its options.
    with _find_library().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def check(status: int, action: str) -> None:
    """Raise if a call into XNNPACK failed."""
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"XNNPACK has not enough memory to {action}")
    if status:
        raise FormatError(f"XNNPACK refuses to {action}: {_STATUS_NAMES.get(status, status)}")


def _find_library() -> Path:
    # Finding the package runs none of its code.
    package = importlib.util.find_spec("executorch")
    if package is None:
        raise LibraryError("the runtime takes XNNPACK from the executorch package, which is not installed")
    for folder in package.submodule_search_locations or ():
        for name in _FILE_NAMES:
            if (path := Path(folder, "lib", name)).exists():
                return path
    raise LibraryError(
        f"this executorch wheel has no XNNPACK library (lib/{_FILE_NAMES[0]}); the Windows wheel never has. "
        "Only tuning, profiling and xnnlower's own runtime need it"
    )
