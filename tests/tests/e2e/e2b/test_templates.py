import os
import uuid

import pytest
from conftest import sh
from e2b import BuildException, Template, wait_for_file


def build(template, name, **options):
    return Template.build(template, name, cpu_count=1, memory_mb=512, **options)


def test_a_build_from_a_private_image_with_files_tags_and_a_start_command(create, tmp_path):
    name, lines = f"t-{uuid.uuid4().hex}", []
    for path in "app/main.txt", "app/deep/more.txt", "one.md", "two.md", "left.log":
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(path)
    template = (
        Template(file_context_path=tmp_path)
        .from_image(f"{os.environ['REGISTRY']}/e2b", username="ann", password="sesame")
        .set_envs({"PATH": "/opt/tools:$PATH", "WORD": "it's", "UNCACHED": name})
        .run_cmd("echo $(whoami) $PWD $WORD ${PATH%%:*} | tee built")
        .copy("*.md", "notes/", mode=0o600)
        .copy("*.log", "renamed")
        .set_workdir("/srv")
        .copy("one.md", "~/own.md")
        .copy("app", "app", user="root")
        .set_start_cmd("echo started > /tmp/up; sleep 100000", wait_for_file("/tmp/up"))
    )
    assert not Template.exists(name)
    built = build(template, name, tags=["default", "v1"], on_build_logs=lambda entry: lines.append(entry.message))
    assert Template.exists(name) and lines.count("user /home/user it's /opt/tools") == 1

    sandbox = create(f"{name}:v1")
    assert sh(sandbox, "pwd; cat /tmp/up app/deep/more.txt") == "/srv\nstarted\napp/deep/more.txt"
    assert sandbox.files.read("renamed") == "left.log"
    assert sandbox.files.read("own.md") == "one.md"
    listed = sh(sandbox, "stat -c '%n %U %a' ~/notes/* app/main.txt").splitlines()
    assert listed == ["/home/user/notes/one.md user 600", "/home/user/notes/two.md user 600", "app/main.txt root 644"]

    Template.assign_tags(f"{name}:v1", ["stable"])
    Template.remove_tags(name, ["v1"])
    later = build(Template().from_template(f"{name}:stable").run_cmd("touch later"), name)
    assert {it.tag: it.build_id for it in Template.get_tags(name)} == {
        "stable": built.build_id,
        "default": later.build_id,
    }
    assert create(name).files.exists("/srv/later")
    assert not create(f"{name}:{built.build_id}").files.exists("/srv/later")


def test_a_failed_build_says_why_and_leaves_no_template():
    name = f"t-{uuid.uuid4().hex}"
    with pytest.raises(BuildException, match="step 2: RUN exit 7"):
        build(Template().from_template("base").set_envs({"A": "b"}).run_cmd("exit 7"), name)
    assert not Template.exists(name)
