"""Print the released dashboard's routes, and whether each takes an id. It reads private names."""

import json

from semel.dashboard.api import CHANGES, QUESTIONS

print(
    json.dumps(
        [
            (method, f"/api/{name}", "id" in request.__struct_fields__)
            for method, requests in (("GET", QUESTIONS), ("POST", CHANGES))
            for name, request in requests.items()
        ]
    )
)
