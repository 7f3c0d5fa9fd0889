import copy
import io

import pytest

ROLLBACK = ("rollback", "prod", "--yes")
UPDATE = ("deploy", "--name", "prod", "--yes")


def test_it_goes_back_with_the_diff_and_the_question_of_deploy(api, prod, command, monkeypatch):
    prod["env"]["MY_KEY"] = "open-sesame"
    before = copy.deepcopy(prod)
    changes = ("--image", "example/worker:v2", "--unset", "MY_KEY", "--gpu", "A40", "--volume", "volume")
    assert command(*UPDATE, *changes).code == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert (command("rollback", prod["id"], "--diff").code, command("rollback", "prod").code) == (3, 1)
    assert len(api.changes) == 1

    done = command(*ROLLBACK)
    assert prod == before | {"gpu": before["gpu"] | {"excludedTypes": []}}
    assert "- Image: example/worker:v2 + Image: example/worker:v0.3.0" in done.said
    assert "sesame" not in done.said


def test_it_leaves_the_scaling_that_was_set_since_and_resumes_a_pause(api, prod, command):
    command(*UPDATE, "--image", "example/worker:v2")
    prod["workers"] |= {"min": 0, "max": 0}
    assert "is paused" in command(*ROLLBACK).err
    assert command(*ROLLBACK, "--max-workers", "3").code == 0
    assert (prod["image"], prod["workers"]) == ("example/worker:v0.3.0", {"min": 0, "max": 3, "idleTimeout": 300})


def test_it_reads_the_rest_apis_names_of_fields_too(api, prod, command):
    old_env = prod["env"] | {"SEED": "1"}
    api.release([{"field": "workers.max", "old": 5, "new": 6}, {"field": "env", "old": old_env, "new": prod["env"]}])
    assert command(*ROLLBACK).code == 0
    assert (prod["workers"]["max"], prod["env"]) == (5, old_env)


@pytest.mark.parametrize(
    ("diff", "said"),
    [
        ([], "no earlier release"),
        ([("template.imageName", None, "example/worker:v0.3.0")], "no earlier release"),
        ([("gpuCount", 2, 1), ("novelty", 1, 2)], "changed novelty"),
        ([("template.env", 7, 8)], "changed template.env"),
        ([("template.env", {"MY_KEY": "***"}, {"MY_KEY": "***"})], "does not match"),
        ([("template.containerDiskInGb", 10, 50)], "disk has 10 GB"),
    ],
)
def test_it_never_goes_only_a_part_of_the_way_or_to_what_would_fail(api, prod, command, diff, said):
    api.release([{"field": field, "old": old, "new": new} for field, old, new in diff])
    done = command(*ROLLBACK)
    assert (done.code, api.changes, said in done.said) == (1, [], True)
