"""Points most of schemathesis's cases at things that exist, so that they get past the look-up."""

import json
import os
import zlib

import schemathesis

# By the first word of a route.
KNOWN = json.loads(os.environ["KNOWN"])
# Schemathesis finds ids in replies, and the later cases need these.
SPARED = json.loads(os.environ["SPARED"])
FINAL = ("/pause", "/stop", "/drain", "/quota")


@schemathesis.hook
def before_call(context, case, kwargs):
    parameters = case.path_parameters or {}
    is_final = case.method.upper() == "DELETE" or case.path.endswith(FINAL)
    if is_final and parameters.get("id") in SPARED:
        parameters["id"] = "spare"
    if is_final or zlib.crc32(repr((case.query, case.body, parameters)).encode()) % 4 == 0:
        return
    for name, kind in (("id", case.path.split("/")[3]), ("process", "processes")):
        if name in parameters and kind in KNOWN:
            parameters[name] = KNOWN[kind]
