"""`quantize: auto` and `quantize_tables: auto`: finds each layer's and table's precision, as an ordinary recipe.

| Module | Job |
|---|---|
| `recipes` | The ordinary recipe that a plan resolves into |
| `units` | What gets a precision, and which it may get |
| `survey`, `probing` | Each option's error: within its layer, and from there at the outputs |
| `costs` | Each option's time |
| `solver` | The best plan within a budget of error |
| `gauges/` | How near a plan comes to each gate, on calibration data that it did not learn from |
| `bench` | Runs and caches all of those measurements |
| `search` | Corrects the budget by real runs, and answers a failed validation |
| `confirming` | Has the plan built and validated |
| `account` | What the manifest and an error say of it |
"""
