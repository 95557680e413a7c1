// `kernel[grid](...)`: binds arguments to parameters, and remembers what Python resolved for each class of them.
#include "launcher.h"

enum { MAX_PARAMETERS = 256 };
enum { PASSED, CONSTANT, PASSED_AND_KEYED };  // a parameter's role. The last is for an autotuner's key.

typedef struct {
  PyObject_HEAD
  PyObject *label, *names, *index, *resolve, *resolved;
  PyObject *defaults;  // owns the entries of `initial`
  PyObject *last_key, *last;
  PyObject *fallback;  // set by `guard`, with the watches
  Watch watches[2];
  PyObject *initial[MAX_PARAMETERS];
  char role[MAX_PARAMETERS];
  int count, positional;
  int used;  // the names from here on are options that no call has given yet
} Dispatcher;

static inline int bind_start(Dispatcher *self, PyObject **values, Py_ssize_t given) {
  if (!self->resolve) {
    PyErr_SetString(PyExc_TypeError, "The dispatcher is not initialised.");
    return -1;
  }
  if (given > self->positional) {
    PyErr_Format(hooks.launch_error, "%U takes %d arguments, and got %zd.", self->label, self->positional, given);
    return -1;
  }
  memcpy(values, self->initial, self->count * sizeof *values);
  return 0;
}

static inline int bind_keyword(Dispatcher *self, PyObject **values, Py_ssize_t given, PyObject *name, PyObject *value) {
  PyObject *found = PyDict_GetItemWithError(self->index, name);
  long slot = found ? PyLong_AsLong(found) : -1;
  if (slot >= self->used) self->used = slot + 1;
  if (slot >= given) return values[slot] = value, 0;
  if (found)
    PyErr_Format(hooks.launch_error, "%U got two values for %S.", self->label, name);
  else if (!PyErr_Occurred())
    PyErr_Format(hooks.launch_error, "%U has no argument %R. It takes %R.", self->label, name, self->names);
  return -1;
}

static int bind_collections(Dispatcher *self, PyObject **values, PyObject *args, PyObject *kwargs) {
  if (!PyTuple_Check(args) || !PyDict_Check(kwargs)) return PyErr_BadArgument(), -1;
  Py_ssize_t given = PyTuple_Size(args), position = 0;
  if (bind_start(self, values, given)) return -1;
  for (Py_ssize_t i = 0; i < given; i++) values[i] = PyTuple_GetItem(args, i);
  PyObject *name, *value;
  while (PyDict_Next(kwargs, &position, &name, &value))
    if (bind_keyword(self, values, given, name, value)) return -1;
  return 0;
}

// The given arguments by name, over the entries of `base`.
static PyObject *named(Dispatcher *self, PyObject **values, PyObject *base) {
  PyObject *dict = base ? PyDict_Copy(base) : PyDict_New();
  for (int i = 0; dict && i < self->count; i++)
    if (values[i] != hooks.missing && PyDict_SetItem(dict, PyTuple_GetItem(self->names, i), values[i])) Py_CLEAR(dict);
  return dict;
}

static PyObject *resolve(Dispatcher *self, PyObject **values, const Arguments *arguments, PyObject *key) {
  PyObject *bound = named(self, values, NULL);
  PyObject *target = bound ? PyObject_CallFunction(self->resolve, "Oi", bound, arguments->device) : NULL;
  Py_XDECREF(bound);
  if (target && PyDict_SetItem(self->resolved, key, target)) Py_CLEAR(target);
  return target;
}

static inline int classify(Dispatcher *self, PyObject **values, Arguments *arguments) {
  arguments_start(arguments);
  for (int i = 0; i < self->positional; i++)
    if ((self->role[i] != CONSTANT && arguments_add(arguments, values[i])) ||
        (self->role[i] != PASSED && arguments_add_constant(arguments, values[i])))
      return -1;
  for (int i = self->positional; i < self->used; i++)
    if (self->role[i] == PASSED ? arguments_add(arguments, values[i])
                                : values[i] != hooks.missing && arguments_add_option(arguments, i, values[i]))
      return -1;
  return arguments_finish(arguments);
}

static inline PyObject *look_up(Dispatcher *self, PyObject **values, Arguments *arguments) {
  if (classify(self, values, arguments)) return NULL;
  if (self->last && Py_SIZE(self->last_key) == arguments->key_size &&
      !memcmp(PyBytes_AsString(self->last_key), arguments->key, arguments->key_size))
    return Py_NewRef(self->last);

  PyObject *key = PyBytes_FromStringAndSize(arguments->key, arguments->key_size);
  if (!key) return NULL;
  PyObject *target = Py_XNewRef(PyDict_GetItem(self->resolved, key));
  if (!target && !(target = resolve(self, values, arguments, key))) return Py_DECREF(key), NULL;
  PyObject *old_key = self->last_key, *old = self->last;
  self->last_key = key;
  self->last = Py_NewRef(target);
  Py_XDECREF(old_key);
  Py_XDECREF(old);
  return target;
}

static inline int launch_plan(Dispatcher *self, LaunchPlan *plan, PyObject *grid, PyObject **values,
                              const Arguments *arguments) {
  if (!PyCallable_Check(grid)) return plan_launch(plan, grid, arguments);
  PyObject *bound = named(self, values, plan->config);
  PyObject *sizes = bound ? PyObject_CallFunctionObjArgs(grid, bound, NULL) : NULL;
  int status = sizes ? plan_launch(plan, sizes, arguments) : -1;
  Py_XDECREF(bound);
  Py_XDECREF(sizes);
  return status;
}

// What was resolved is one of these:
// - a LaunchPlan;
// - (plan, result, changes): the launch returns `result`, and first sets each (dict, name, value) of `changes`;
// - a Python callable that takes the grid and the arguments by name.
static inline PyObject *launch(Dispatcher *self, PyObject *target, PyObject *grid, PyObject **values,
                               const Arguments *arguments) {
  PyObject *result = Py_None;
  if (PyTuple_CheckExact(target)) {
    PyObject *changes = PyTuple_GetItem(target, 2);
    if (!changes) return NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(changes); i++) {
      PyObject *change = PyTuple_GetItem(changes, i), *value = change ? PyTuple_GetItem(change, 2) : NULL;
      if (!value || PyDict_SetItem(PyTuple_GetItem(change, 0), PyTuple_GetItem(change, 1), value)) return NULL;
    }
    result = PyTuple_GetItem(target, 1);
    target = PyTuple_GetItem(target, 0);
  }
  if ((PyObject *)Py_TYPE(target) == plan_type)
    return launch_plan(self, (LaunchPlan *)target, grid, values, arguments) ? NULL : Py_NewRef(result);
  PyObject *bound = named(self, values, NULL);
  result = bound ? PyObject_CallFunctionObjArgs(target, grid, bound, NULL) : NULL;
  Py_XDECREF(bound);
  return result;
}

// Calls `fallback(grid)(*args, **keywords)`.
static PyObject *fall_back(Dispatcher *self, PyObject *grid, PyObject *const *args, Py_ssize_t given,
                           PyObject *keywords) {
  PyObject *tuple = PyTuple_New(given), *dict = tuple ? PyDict_New() : NULL;
  for (Py_ssize_t i = 0; dict && i < given; i++) PyTuple_SetItem(tuple, i, Py_NewRef(args[i]));
  for (Py_ssize_t i = 0; dict && keywords && i < Py_SIZE(keywords); i++)
    if (PyDict_SetItem(dict, PyTuple_GetItem(keywords, i), args[given + i])) Py_CLEAR(dict);
  PyObject *function = dict ? PyObject_CallFunctionObjArgs(self->fallback, grid, NULL) : NULL;
  PyObject *result = function ? PyObject_Call(function, tuple, dict) : NULL;
  Py_XDECREF(function);
  Py_XDECREF(dict);
  Py_XDECREF(tuple);
  return result;
}

static PyObject *call_with_grid(PyObject *pair, PyObject *const *args, Py_ssize_t given, PyObject *keywords) {
  Dispatcher *self = (Dispatcher *)PyTuple_GetItem(pair, 0);
  PyObject *grid = PyTuple_GetItem(pair, 1), *values[MAX_PARAMETERS];
  Arguments arguments;
  for (int i = 0; self->fallback && i < 2; i++) {
    int status = watch_holds(&self->watches[i]);
    if (status < 1) return status ? NULL : fall_back(self, grid, args, given, keywords);
  }
  if (bind_start(self, values, given)) return NULL;
  if (given) memcpy(values, args, given * sizeof *values);
  for (Py_ssize_t i = 0, count = keywords ? Py_SIZE(keywords) : 0; i < count; i++)
    if (bind_keyword(self, values, given, PyTuple_GetItem(keywords, i), args[given + i])) return NULL;
  PyObject *target = look_up(self, values, &arguments);
  if (!target) return NULL;
  PyObject *result = target == Py_None && self->fallback ? fall_back(self, grid, args, given, keywords)
                                                         : launch(self, target, grid, values, &arguments);
  Py_DECREF(target);
  return result;
}

static PyObject *dispatcher_subscript(PyObject *self, PyObject *grid) {
  static PyMethodDef method = {"launch", (PyCFunction)(void *)call_with_grid, METH_FASTCALL | METH_KEYWORDS};
  PyObject *pair = PyTuple_Pack(2, self, grid);
  PyObject *bound = pair ? PyCFunction_NewEx(&method, pair, NULL) : NULL;
  Py_XDECREF(pair);
  return bound;
}

// `__getitem__` for Triton's classes. A kernel's `_strata_shortcut` is (dispatcher, kernel), or holds no kernel.
static PyObject *shortcut_name, *own_subscript;

static PyObject *kernel_subscript(PyObject *kernel, PyObject *grid) {
  PyObject *shortcut = PyObject_GetAttr(kernel, shortcut_name), *owner = shortcut ? PyTuple_GetItem(shortcut, 1) : NULL;
  PyObject *result = !owner            ? NULL
                     : owner == kernel ? dispatcher_subscript(PyTuple_GetItem(shortcut, 0), grid)  // and not a copy
                                       : PyObject_CallFunctionObjArgs(own_subscript, kernel, grid, NULL);
  Py_XDECREF(shortcut);
  return result;
}

PyObject *shortcut_method(PyObject *module, PyObject *fallback) {
  static PyMethodDef method = {"__getitem__", kernel_subscript, METH_O};
  if (!shortcut_name && !(shortcut_name = PyUnicode_InternFromString("_strata_shortcut"))) return NULL;
  Py_XDECREF(own_subscript);
  own_subscript = Py_NewRef(fallback);
  return PyDescr_NewMethod(&PyBaseObject_Type, &method);
}

static PyObject *dispatcher_run(Dispatcher *self, PyObject *const *args, Py_ssize_t given) {
  PyObject *values[MAX_PARAMETERS];
  Arguments arguments;
  if (given != 3 && given != 4) return PyErr_BadArgument(), NULL;
  PyObject *target = bind_collections(self, values, args[1], args[2]) ? NULL : look_up(self, values, &arguments);
  if (!target) return NULL;
  if (given == 4 && args[3] != Py_None) arguments.stream = args[3];
  PyObject *result = launch(self, target, args[0], values, &arguments);
  Py_DECREF(target);
  return result;
}

static PyObject *dispatcher_remember(Dispatcher *self, PyObject *const *args, Py_ssize_t given) {
  PyObject *values[MAX_PARAMETERS];
  Arguments arguments;
  if (given != 3) return PyErr_BadArgument(), NULL;
  if (bind_collections(self, values, args[0], args[1]) || classify(self, values, &arguments)) return NULL;
  PyObject *key = PyBytes_FromStringAndSize(arguments.key, arguments.key_size);
  int status = key ? PyDict_SetItem(self->resolved, key, args[2]) : -1;
  Py_XDECREF(key);
  Py_CLEAR(self->last);
  return status ? NULL : Py_NewRef(Py_None);
}

static PyObject *dispatcher_guard(Dispatcher *self, PyObject *args) {
  PyObject *first, *second, *fallback;
  if (!PyArg_ParseTuple(args, "O!O!O", &PyList_Type, &first, &PyList_Type, &second, &fallback)) return NULL;
  if (self->fallback) return PyErr_BadArgument(), NULL;
  self->watches[0].list = Py_NewRef(first);
  self->watches[1].list = Py_NewRef(second);
  self->fallback = Py_NewRef(fallback);
  return Py_NewRef(Py_None);
}

static PyObject *dispatcher_look_up(Dispatcher *self, PyObject *const *args, Py_ssize_t given) {
  PyObject *values[MAX_PARAMETERS];
  Arguments arguments;
  if (given != 2) return PyErr_BadArgument(), NULL;
  return bind_collections(self, values, args[0], args[1]) ? NULL : look_up(self, values, &arguments);
}

static PyObject *dispatcher_bind(Dispatcher *self, PyObject *const *args, Py_ssize_t given) {
  PyObject *values[MAX_PARAMETERS];
  if (given != 2) return PyErr_BadArgument(), NULL;
  return bind_collections(self, values, args[0], args[1]) ? NULL : named(self, values, NULL);
}

static int dispatcher_init(Dispatcher *self, PyObject *args, PyObject *kwargs) {
  PyObject *label, *names, *roles, *defaults, *resolve;
  int positional;
  if (!PyArg_ParseTuple(args, "UO!O!O!iO", &label, &PyTuple_Type, &names, &PyTuple_Type, &roles, &PyTuple_Type,
                        &defaults, &positional, &resolve))
    return -1;
  Py_ssize_t count = PyTuple_Size(names);
  if (count > MAX_PARAMETERS) {
    PyErr_Format(hooks.launch_error, "%U has %zd parameters, and the limit is %d.", label, count, MAX_PARAMETERS);
    return -1;
  }
  if (self->index || PyTuple_Size(roles) != count || PyTuple_Size(defaults) != count || positional > count)
    return PyErr_BadArgument(), -1;
  if (!(self->index = PyDict_New()) || !(self->resolved = PyDict_New())) return -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *slot = PyLong_FromSsize_t(i);
    int status = slot ? PyDict_SetItem(self->index, PyTuple_GetItem(names, i), slot) : -1;
    Py_XDECREF(slot);
    if (status) return -1;
    self->role[i] = PyLong_AsLong(PyTuple_GetItem(roles, i));
    if (PyErr_Occurred()) return -1;
    self->initial[i] = PyTuple_GetItem(defaults, i);
    if (self->role[i] == PASSED || self->initial[i] != hooks.missing) self->used = i + 1;
  }
  self->count = count;
  self->positional = positional;
  self->label = Py_NewRef(label);
  self->names = Py_NewRef(names);
  self->defaults = Py_NewRef(defaults);
  self->resolve = Py_NewRef(resolve);
  return 0;
}

#define REFERENCES(X)                                                                                \
  X(resolve) X(fallback) X(label) X(names) X(index) X(resolved) X(defaults) X(last) X(last_key) \
  X(watches[0].list) X(watches[1].list)

static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
#define VISIT(field) Py_VISIT(self->field);
  REFERENCES(VISIT)
  Py_VISIT(Py_TYPE((PyObject *)self));
  return 0;
}

static int dispatcher_clear(Dispatcher *self) {
#define CLEAR(field) Py_CLEAR(self->field);
  REFERENCES(CLEAR)
  return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
  PyTypeObject *type = Py_TYPE((PyObject *)self);
  PyObject_GC_UnTrack(self);
  dispatcher_clear(self);
  for (int i = 0; i < 2; i++) PyMem_Free(self->watches[i].rows);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF((PyObject *)type);
}

static PyMethodDef dispatcher_methods[] = {
    {"run", (PyCFunction)(void *)dispatcher_run, METH_FASTCALL},
    {"look_up", (PyCFunction)(void *)dispatcher_look_up, METH_FASTCALL},
    {"remember", (PyCFunction)(void *)dispatcher_remember, METH_FASTCALL},
    {"guard", (PyCFunction)dispatcher_guard, METH_VARARGS},
    {"bind", (PyCFunction)(void *)dispatcher_bind, METH_FASTCALL},
    {NULL},
};
static PyType_Slot dispatcher_slots[] = {
    {Py_tp_new, PyType_GenericNew},      {Py_tp_init, dispatcher_init},
    {Py_tp_dealloc, dispatcher_dealloc}, {Py_tp_traverse, dispatcher_traverse},
    {Py_tp_clear, dispatcher_clear},     {Py_mp_subscript, dispatcher_subscript},
    {Py_tp_methods, dispatcher_methods}, {0},
};
PyType_Spec dispatcher_spec = {"strata_kernels._launcher.Dispatcher", sizeof(Dispatcher), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, dispatcher_slots};
