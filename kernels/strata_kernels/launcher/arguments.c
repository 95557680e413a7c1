// Reads Python values into leaves, and their classes into a key. The key must tell apart whatever signature.py's
// `accepts` does; only the range of an integer narrower than 32 bits is left to the packing.
#include "launcher.h"

// DLPack's exchange API, major version 1: a tensor's pointer, dtype, device and stream without linking its library.
typedef struct Exchange {
  uint32_t major, minor;
  const struct Exchange *older;
  void *unused[3];
  int (*view)(void *object, TensorView *out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} Exchange;

enum { DLPACK_CUDA = 2, KNOWN_TYPES = 8, MAX_DEPTH = 16, TENSOR_MAP_SIZE = 128 };

static struct {
  PyTypeObject *type;
  const Exchange *exchange;
} known[KNOWN_TYPES];
static PyObject *exchange_name, *subclasses;

int arguments_init(void) {
  exchange_name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  subclasses = PySet_New(NULL);
  return exchange_name && subclasses ? 0 : -1;
}

static inline bool is_known(PyTypeObject *type, const Exchange **exchange) {
  for (int i = 0; i < KNOWN_TYPES && known[i].type; i++)
    if (known[i].type == type) return *exchange = known[i].exchange, true;
  return false;
}

static const Exchange *learn_type(PyTypeObject *type) {
  static int next;
  PyObject *capsule = PyObject_GetAttr((PyObject *)type, exchange_name);
  const Exchange *exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  PyErr_Clear();
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (exchange && !exchange->view) exchange = NULL;
  PyTypeObject *evicted = known[next].type;
  known[next].type = (PyTypeObject *)Py_NewRef((PyObject *)type);
  known[next].exchange = exchange;
  next = (next + 1) % KNOWN_TYPES;
  Py_XDECREF((PyObject *)evicted);
  return exchange;
}

static int too_many(void) {
  PyErr_Format(hooks.launch_error, "A launch takes at most %d values, %d deep, and %d bytes of constants.",
               MAX_LEAVES, MAX_DEPTH, MAX_KEY);
  return -1;
}

static inline int put(Arguments *arguments, char tag, const void *bytes, size_t size) {
  if (arguments->key_size + 1 + size > MAX_KEY) return too_many();
  arguments->key[arguments->key_size] = tag;
  memcpy(arguments->key + arguments->key_size + 1, bytes, size);
  arguments->key_size += 1 + size;
  return 0;
}

static int put_text(Arguments *arguments, char tag, PyObject *text) {
  Py_ssize_t size;
  const char *bytes = PyUnicode_AsUTF8AndSize(text, &size);
  return !bytes || put(arguments, tag, &size, sizeof size) ? -1 : put(arguments, '=', bytes, size);
}

static inline int put_device(Arguments *arguments, int32_t device) {
  if (device >= 0 && arguments->device < 0) arguments->device = device;
  return put(arguments, '@', &device, sizeof device);
}

// The slow path, for whatever has no exchange API: Python answers (class, address, device).
static int put_described(Arguments *arguments, PyObject *value, Leaf *leaf) {
  PyObject *answer = PyObject_CallFunctionObjArgs(hooks.describe, value, NULL), *text;
  unsigned long long address;
  int device;
  if (!answer) return -1;
  int status = PyArg_ParseTuple(answer, "UKi", &text, &address, &device) ? put_text(arguments, 'o', text) : -1;
  Py_DECREF(answer);
  if (status) return -1;
  *leaf = (Leaf){.kind = LEAF_POINTER, .bits = address};
  return put_device(arguments, device);
}

static bool is_empty(const TensorView *view) {
  for (int i = 0; i < view->rank; i++)
    if (view->shape[i] == 0) return true;
  return false;
}

static inline bool read_view(Arguments *arguments, PyObject *value, const Exchange *exchange, TensorView *view) {
  if (!exchange) return false;
  if (exchange->view(value, view)) return PyErr_Clear(), false;
  if (view->device_type != DLPACK_CUDA || (!view->data && !is_empty(view))) return false;
  arguments->exchange = exchange;
  return true;
}

static inline int put_object(Arguments *arguments, PyObject *value, const Exchange *exchange, Leaf *leaf) {
  TensorView view;
  if (!read_view(arguments, value, exchange, &view)) return put_described(arguments, value, leaf);
  *leaf = (Leaf){.kind = LEAF_POINTER, .bits = (uint64_t)view.data + view.byte_offset};
  if (put(arguments, leaf->bits % 16 ? 't' : 'T', &view.dtype, sizeof view.dtype)) return -1;
  return put_device(arguments, view.device_id);
}

static inline int put_integer(Arguments *arguments, PyObject *value, Leaf *leaf) {
  int overflow;
  int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  *leaf = (Leaf){.kind = LEAF_SIGNED, .integer = number};
  char width = number < INT32_MIN ? 0 : number < 0 ? 1 : number <= INT32_MAX ? 2 : number <= UINT32_MAX ? 3 : 4;
  if (overflow) {
    *leaf = (Leaf){.kind = LEAF_UNSIGNED, .bits = PyLong_AsUnsignedLongLong(value)};
    width = 5;
    if (PyErr_Occurred()) {
      PyErr_Clear();
      leaf->kind = LEAF_OTHER;
      width = 6;
    }
  }
  char class = width | (leaf->bits % 16 == 0) << 3 | (leaf->bits == 1) << 4;
  return put(arguments, 'i', &class, 1);
}

// A named tuple or an enum's member is not its plain value. The class is kept, so that its address stays its own.
static int put_subclass(Arguments *arguments, PyTypeObject *type) {
  return PySet_Add(subclasses, (PyObject *)type) ? -1 : put(arguments, 'c', &type, sizeof type);
}

static int add(Arguments *arguments, PyObject *value, bool constant, int depth);

static int put_items(Arguments *arguments, PyObject *tuple, bool constant, int depth) {
  if (depth == MAX_DEPTH) return too_many();
  if (!PyTuple_CheckExact(tuple) && put_subclass(arguments, Py_TYPE(tuple))) return -1;
  if (put(arguments, '(', "", 0)) return -1;
  for (Py_ssize_t i = 0, size = PyTuple_Size(tuple); i < size; i++)
    if (add(arguments, PyTuple_GetItem(tuple, i), constant, depth + 1)) return -1;
  return put(arguments, ')', "", 0);
}

static inline int add(Arguments *arguments, PyObject *value, bool constant, int depth) {
  if (value == hooks.missing) return put(arguments, '?', "", 0);
  PyTypeObject *type = Py_TYPE(value);
  const Exchange *exchange = NULL;
  bool is_integer = type == &PyLong_Type, is_object = !is_integer && is_known(type, &exchange);
  if (!is_integer && !is_object && PyTuple_Check(value)) return put_items(arguments, value, constant, depth);

  Leaf unused, *leaf = &unused;
  if (!constant) {
    if (arguments->leaf_count == MAX_LEAVES) return too_many();
    leaf = &arguments->leaves[arguments->leaf_count++];
  }
  leaf->kind = LEAF_OTHER;
  if (is_object) return put_object(arguments, value, exchange, leaf);
  if (type == &PyBool_Type) {
    *leaf = (Leaf){.kind = LEAF_SIGNED, .integer = value == Py_True};
    return put(arguments, leaf->integer ? 'Y' : 'N', "", 0);
  }
  if (is_integer || PyLong_Check(value)) {
    if ((!is_integer && put_subclass(arguments, type)) || put_integer(arguments, value, leaf)) return -1;
    if (constant && leaf->kind == LEAF_OTHER) return put_described(arguments, value, leaf);
    return constant ? put(arguments, '=', &leaf->bits, sizeof leaf->bits) : 0;
  }
  if (value == Py_None) return *leaf = (Leaf){.kind = LEAF_POINTER, .bits = 0}, put(arguments, '0', "", 0);
  if (PyFloat_Check(value)) {
    if (constant && type != &PyFloat_Type && put_subclass(arguments, type)) return -1;
    *leaf = (Leaf){.kind = LEAF_FLOAT, .real = PyFloat_AsDouble(value)};
    return constant ? put(arguments, 'F', &leaf->real, sizeof leaf->real) : put(arguments, 'f', "", 0);
  }
  if (PyUnicode_Check(value))
    return type != &PyUnicode_Type && put_subclass(arguments, type) ? -1 : put_text(arguments, 's', value);
  if (type == &PyBytes_Type) {
    if (PyBytes_Size(value) == TENSOR_MAP_SIZE) *leaf = (Leaf){.kind = LEAF_BYTES, .bytes = PyBytes_AsString(value)};
    return put(arguments, 'm', "", 0);
  }
  return put_object(arguments, value, learn_type(type), leaf);
}

void arguments_start(Arguments *arguments) {
  arguments->leaf_count = arguments->key_size = 0;
  arguments->device = ANY_DEVICE;
  arguments->exchange = NULL;
  arguments->stream = NULL;
}

int arguments_add(Arguments *arguments, PyObject *value) { return add(arguments, value, false, 0); }

int arguments_add_constant(Arguments *arguments, PyObject *value) { return add(arguments, value, true, 0); }

int arguments_add_option(Arguments *arguments, unsigned char slot, PyObject *value) {
  return put(arguments, '#', &slot, 1) ? -1 : add(arguments, value, true, 0);
}

int arguments_put(Arguments *arguments, char tag, const void *bytes, size_t size) {
  return put(arguments, tag, bytes, size);
}

// False, with no error set, unless it is a tensor with memory on a GPU.
bool arguments_view(Arguments *arguments, PyObject *value, TensorView *view) {
  const Exchange *exchange;
  if (!is_known(Py_TYPE(value), &exchange)) exchange = learn_type(Py_TYPE(value));
  return read_view(arguments, value, exchange, view);
}

// With no tensor to name a device, the launch goes to the current one.
int arguments_finish(Arguments *arguments) {
  if (arguments->device >= 0) return 0;
  PyObject *ordinal = PyObject_CallNoArgs(hooks.current_device);
  if (!ordinal) return -1;
  long device = PyLong_AsLong(ordinal);
  Py_DECREF(ordinal);
  return PyErr_Occurred() ? -1 : put_device(arguments, device);
}

int arguments_stream(const Arguments *arguments, int device, void **stream) {
  if (arguments->exchange && !arguments->stream) return arguments->exchange->current_stream(DLPACK_CUDA, device, stream);
  PyObject *handle =
      arguments->stream ? Py_NewRef(arguments->stream) : PyObject_CallFunction(hooks.current_stream, "i", device);
  if (!handle) return -1;
  *stream = PyLong_AsVoidPtr(handle);
  Py_DECREF(handle);
  return PyErr_Occurred() ? -1 : 0;
}
