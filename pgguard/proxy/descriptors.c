/* descriptors.py, without what the standard library adds to each call: releasing the GIL, which a
 * non-blocking socket has no need of, and allocating the largest possible result. */
#include <Python.h>
#include <sys/socket.h>

#define READ_BYTES 65536

static PyObject *receive(PyObject *module, PyObject *argument)
{
    static char buffer[READ_BYTES]; /* guarded by the GIL */
    long descriptor = PyLong_AsLong(argument);
    if (descriptor == -1 && PyErr_Occurred())
        return NULL;
    ssize_t count = recv((int)descriptor, buffer, sizeof buffer, MSG_DONTWAIT);
    if (count < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    return PyBytes_FromStringAndSize(buffer, count);
}

static PyObject *sent(long descriptor, const void *bytes, Py_ssize_t size)
{
    ssize_t count = send((int)descriptor, bytes, (size_t)size, MSG_DONTWAIT);
    return count < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromSsize_t(count);
}

static PyObject *send_(PyObject *module, PyObject *const *arguments, Py_ssize_t given)
{
    Py_buffer data;
    if (given != 2)
        return PyErr_Format(PyExc_TypeError, "send takes a descriptor and bytes");
    long descriptor = PyLong_AsLong(arguments[0]);
    if (descriptor == -1 && PyErr_Occurred())
        return NULL;
    if (PyBytes_CheckExact(arguments[1]))
        return sent(descriptor, PyBytes_AS_STRING(arguments[1]), PyBytes_GET_SIZE(arguments[1]));
    if (PyObject_GetBuffer(arguments[1], &data, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *result = sent(descriptor, data.buf, data.len);
    PyBuffer_Release(&data);
    return result;
}

static PyMethodDef functions[] = {
    {"receive", receive, METH_O, NULL},
    {"send", (PyCFunction)(void (*)(void))send_, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "descriptors", NULL, -1, functions};

PyMODINIT_FUNC PyInit_descriptors(void)
{
    return PyModule_Create(&definition);
}
