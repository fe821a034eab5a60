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
  DOCCC_DEVICE_ERROR = 5,       /* the driver or the system failed */
  DOCCC_CANCELLED = 6           /* NAME_cancel ended the call */
};

/* Numbered as in ONNX's TensorProto. A bool is one byte, and is true unless it is 0.
   A 4-bit integer is the low half of a byte of its own. */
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
  DOCCC_BFLOAT16 = 16,
  DOCCC_FLOAT8_E4M3FN = 17,
  DOCCC_FLOAT8_E5M2 = 19,
  DOCCC_UINT4 = 21,
  DOCCC_INT4 = 22
};

/* Each struct starts with its own size, so that later versions can add fields. */

typedef struct doccc_options {
  size_t size;
  int32_t threads; /* CPU: 0 means DOCCC_NUM_THREADS, or else every core that the process may use */
  int32_t device;  /* CUDA: an ordinal; -1 means this thread's current device, or else the first */
} doccc_options;

#define DOCCC_OPTIONS_INIT {sizeof(doccc_options), 0, -1}

struct doccc_signature;

typedef struct doccc_call {
  size_t size;
  const int64_t *dims;           /* in the signature's order; may be NULL if none is open */
  void *stream;                  /* CUDA: a cudaStream_t; NULL is the default stream */
  int64_t *const *output_shapes; /* NULL, or for each output NULL or room for its actual shape */
  int64_t host_memory;           /* CUDA: if not 0, the buffers are the host's, and the call waits */
  void *state;                   /* a NAME_state, which a model with state needs */
  const uint64_t *seed;          /* of the random operators; with NULL each call draws anew */
  const struct doccc_signature *function; /* from NAME_function; NULL is the library's first */
} doccc_call;

#define DOCCC_CALL_INIT {sizeof(doccc_call), NULL, NULL, NULL, 0, NULL, NULL, NULL}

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
  int32_t is_written;   /* a call writes to this input */
} doccc_tensor;

/* Describes one function. All of a library's list the same state. */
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
  int32_t state_count;
  const doccc_tensor *const *state; /* a cache has its capacity in `shape`, and its length in `dims` */
  int32_t is_random;                /* it has random operators */
  int32_t function_count;
  const struct doccc_signature *const *functions; /* all of the library's */
  const char *name;
} doccc_signature;

#endif /* DOCCC_ABI_H */
