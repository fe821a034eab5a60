/* A model compiled by doccc for cpu.
 *
 * dims[0]: "batch", 1 to 4
 * inputs[0]: "image", float32["batch"][32][12][12]
 * inputs[1]: "label", int64["batch"]
 * outputs[0]: "y", float32["batch"][36][24]
 */
#ifndef DOCCC_LIBRARY_cpu_H
#define DOCCC_LIBRARY_cpu_H

/* The types that all doccc libraries share. Each library's header holds a copy. */
#ifndef DOCCC_ABI_H
#define DOCCC_ABI_H

#include <stddef.h>
#include <stdint.h>

#define DOCCC_ABI_VERSION 1

/* After any status but DOCCC_OK, NAME_last_error() gives the cause. */
enum doccc_status {
  DOCCC_OK = 0,
  DOCCC_INVALID_ARGUMENT = 1,   /* a pointer, a size or an option is wrong */
  DOCCC_INVALID_DATA = 2,       /* the inputs' values led to a fault, such as an index out of range */
  DOCCC_OUT_OF_MEMORY = 3,
  DOCCC_UNSUPPORTED_DEVICE = 4, /* the library was not built for this CPU or GPU, or there is no GPU */
  DOCCC_DEVICE_ERROR = 5        /* the driver or the system failed */
};

/* Numbered as in ONNX's TensorProto. A bool is one byte, and is true unless it is 0. */
enum doccc_dtype {
  DOCCC_FLOAT32 = 1,
  DOCCC_UINT8 = 2,
  DOCCC_INT8 = 3,
  DOCCC_UINT16 = 4,
  DOCCC_INT16 = 5,
  DOCCC_INT32 = 6,
  DOCCC_INT64 = 7,
  DOCCC_BOOL = 9,
  DOCCC_FLOAT16 = 10,
  DOCCC_FLOAT64 = 11,
  DOCCC_UINT32 = 12,
  DOCCC_UINT64 = 13,
  DOCCC_BFLOAT16 = 16
};

/* Each struct starts with its own size, so that later versions can add fields. */

typedef struct doccc_options {
  size_t size;
  int32_t threads; /* CPU: 0 means DOCCC_NUM_THREADS, or else every core that the process may use */
  int32_t device;  /* CUDA: an ordinal; -1 means this thread's current device, or else the first */
} doccc_options;

#define DOCCC_OPTIONS_INIT {sizeof(doccc_options), 0, -1}

typedef struct doccc_call {
  size_t size;
  const int64_t *dims;           /* in the signature's order; may be NULL if none is open */
  void *stream;                  /* CUDA: a cudaStream_t; NULL is the default stream */
  int64_t *const *output_shapes; /* NULL, or for each output NULL or room for its actual shape */
  int64_t host_memory;           /* CUDA: if not 0, the buffers are the host's, and the call waits */
} doccc_call;

#define DOCCC_CALL_INIT {sizeof(doccc_call), NULL, NULL, NULL, 0}

typedef struct doccc_dim {
  size_t size;
  const char *name;
  int64_t min;
  int64_t max;
} doccc_dim;

typedef struct doccc_tensor {
  size_t size;
  const char *name;
  int32_t dtype; /* a doccc_dtype */
  int32_t rank;
  size_t element_bytes;
  const int64_t *shape; /* -1 where the size is open */
  const int32_t *dims;  /* for each axis, the position of the named dimension that it equals, or -1 */
} doccc_tensor;

typedef struct doccc_signature {
  size_t size;
  int32_t abi_version;
  int32_t dim_count;
  int32_t input_count;
  int32_t output_count;
  const char *target; /* "cpu" or "cuda" */
  const doccc_dim *const *dims;
  const doccc_tensor *const *inputs;
  const doccc_tensor *const *outputs;
} doccc_signature;

#endif /* DOCCC_ABI_H */

#ifdef __cplusplus
extern "C" {
#endif

/* A context serves one call at a time. Contexts share the weights. Each int returned is a doccc_status. */
typedef struct cpu_context cpu_context;

/* `options` may be NULL. */
int cpu_create(cpu_context **context, const doccc_options *options);

/* Buffers are dense, row-major and aligned to their elements, and no output may overlap another buffer.
 * `call` may be NULL. On a GPU the work is only queued, unless the call is on host memory. */
int cpu_run(cpu_context *context, const void *const *inputs, void *const *outputs, doccc_call *call);

/* Waits for the context's calls, and reports a fault that was raised on the device. */
int cpu_synchronize(cpu_context *context);

void cpu_destroy(cpu_context *context);

/* The cause of this thread's last failure. */
const char *cpu_last_error(void);

const doccc_signature *cpu_signature(void);

/* Writes the shape that an output has when the named dimensions are `dims`. Where the data decide a size,
 * this is the room that the output needs, and a call's `output_shapes` gives the shape that it filled. */
int cpu_output_shape(const int64_t *dims, int output, int64_t *shape);

#ifdef __cplusplus
}
#endif

#endif
