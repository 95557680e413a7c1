// Whether what a kernel was proved with is still as it was. It runs before every activated launch.
#include "launcher.h"

// A row is (scope, name, value). What it compares with the value depends on the scope's type.
static int read_row(PyObject *tuple, WatchRow *row) {
  if (!(row->value = PyTuple_GetItem(tuple, 2))) return -1;
  row->scope = PyTuple_GetItem(tuple, 0);
  row->name = PyTuple_GetItem(tuple, 1);
  row->kind = PyDict_CheckExact(row->scope) ? WATCH_ENTRY : PyList_CheckExact(row->scope) ? WATCH_LENGTH : WATCH_CALL;
  row->position = -1;
  if (row->kind == WATCH_LENGTH && (row->length = PyLong_AsSsize_t(row->value)) < 0) return -1;
  return 0;
}

// Reading an entry at its position is quicker than looking it up. If it has moved, another key is found there.
static void find_position(WatchRow *row) {
  PyObject *key;
  for (Py_ssize_t at = 0, next = 0; PyDict_Next(row->scope, &next, &key, NULL); at = next)
    if (key == row->name) row->position = at;
}

// 1, 0, or -1 with an error.
static inline int holds(WatchRow row) {
  PyObject *key, *now;
  switch (row.kind) {
    case WATCH_LENGTH: return Py_SIZE(row.scope) == row.length;
    case WATCH_ENTRY:
      if (row.position >= 0 && PyDict_Next(row.scope, &row.position, &key, &now) && key == row.name)
        return now == row.value;
      now = PyDict_GetItemWithError(row.scope, row.name);  // a name is a string, so this cannot fail
      return (now ? now : hooks.missing) == row.value;
    default: now = PyObject_CallMethod(row.scope, "get", "OO", row.name, hooks.missing);
  }
  if (!now) return -1;
  Py_DECREF(now);
  return now == row.value;
}

PyObject *watch_unchanged(PyObject *module, PyObject *list) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
    WatchRow row;
    int status = read_row(PyList_GetItem(list, i), &row) ? -1 : holds(row);
    if (status < 1) return status ? NULL : Py_NewRef(Py_False);
  }
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_True);
}

int watch_holds(Watch *watch) {
  Py_ssize_t count = Py_SIZE(watch->list);
  if (count != watch->count) {
    WatchRow *rows = PyMem_Realloc(watch->rows, count * sizeof *rows);
    if (!rows) return PyErr_NoMemory(), -1;
    watch->rows = rows;
    for (; watch->count < count; watch->count++) {
      if (read_row(PyList_GetItem(watch->list, watch->count), &rows[watch->count])) return -1;
      if (rows[watch->count].kind == WATCH_ENTRY) find_position(&rows[watch->count]);
    }
  }
  for (Py_ssize_t i = 0; i < watch->count; i++) {
    int status = holds(watch->rows[i]);
    if (status < 1) return status;
  }
  return 1;
}
