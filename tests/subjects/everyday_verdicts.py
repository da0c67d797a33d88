"""For each of `everyday_connectors`: the rules that its fault may break, and its settings."""

TWINS = {"torch.ops.everyday.to_host": "everyday_connectors:twin_of_to_host"}
STYLES = {
    "StagesLoads": ({"slot-ownership"}, {}),
    "SavesAStepLater": ({"slot-ownership"}, {}),
    "CopiesByCtypes": ({"publish-after-store"}, {}),
    "CopiesByBindings": ({"slot-ownership"}, {}),
    "ReadsThroughNumpy": ({"loaded-kv-correct"}, {}),
    "HasAnOperator": ({"publish-after-store"}, {"twins": TWINS}),
    "Serialises": ({"loaded-kv-correct"}, {}),
    "Quantises": ({"loaded-kv-correct"}, {"lossy": True}),
    "WritesInTheBackground": ({"no-crash-on-legal-input"}, {}),
    "CountsItsJobs": ({"no-crash-on-legal-input"}, {}),
    "MakesItsOwnKeys": ({"keys-isolate-tenants"}, {}),
    "HandsOver": ({"loaded-kv-correct"}, {}),
    "KeepsItsFirstPageSize": ({"loaded-kv-correct"}, {}),
    "WaitsByLayer": ({"sync-load-before-use"}, {}),
}
TRUE_WARNINGS = {"scheduler-never-blocks", "survives-io-errors"}
"""They all look for files in a lookup, and let an I/O error end the engine."""


def settings_of(name, faulty=False):
    config = {
        "kv_connector": name,
        "kv_connector_module_path": "everyday_connectors",
        "kv_connector_extra_config": {"folder": "{tmp}", "faulty": faulty},
    }
    return {"kv_transfer_config": config, "vllm": "0.36.0", **STYLES.get(name, ((), {}))[1]}
