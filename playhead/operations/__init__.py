"""What commands ask of a store, whether it is this machine's or that of the server in `PLAYHEAD_SERVER`.

A command names a function and its arguments, and a `Store` runs it. `LocalStore` calls the function. `ServerStore`
sends its name and arguments to the server, whose own `LocalStore` calls it for that caller. So both give the same
result, and no SQL is sent other than a user's own query. `catalog` lists the functions that may be named.
"""
