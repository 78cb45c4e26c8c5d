/* Included ahead of the C that mypyc writes, in which nearly every line has a path that raises.
 * Told that those are rare, the compiler moves them away from the code that runs for each message. */
struct _object;

#define COLD __attribute__((cold))

COLD void PyErr_SetString(struct _object *, const char *);
COLD void CPy_AddTraceback(const char *, const char *, int, struct _object *);
COLD void CPy_AttributeError(const char *, const char *, const char *, const char *, int,
                             struct _object *);
COLD void CPy_TypeError(const char *, struct _object *);
COLD void CPy_TypeErrorTraceback(const char *, const char *, int, struct _object *, const char *,
                                 struct _object *);
