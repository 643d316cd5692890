//! Dockerfiles, the cache of their steps, names, and start commands.

use crate::{
    images::{Workshop, assert_failed, finish, image, printed, server},
    restart::{holdings, started},
};
use coppice_tests::{Registry, Server, TOKEN, Upstream, rounds, until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::thread;

const DOCKERFILE: &str = r#"# syntax=docker/dockerfile:1
arg TOOLS
from $TOOLS as tools
run busybox mkdir -p /out/sub && echo made > /out/sub/made && busybox chown 5:6 /out/sub/made

FROM base AS unused
RUN false

From base
USER root
ARG WHO=nobody
ENV GREETING="hello $WHO" \
    # A comment in a continuation.
    PATH=/opt/bin:$PATH
WORKDIR /srv
workdir app
COPY --chown=user --chmod=640 src/*.txt missing* ./
COPY . all
COPY --from=tools /out /opt/out
ADD pack.tar.bz2 https://api.test/redirect?https://other.test/page added/
COPY --chmod=755 <<TEXT /opt/bin/greet
#!/bin/sh
echo "$GREETING, \$(whoami)"
TEXT
SHELL ["/bin/bash", "-ec"]
RUN --mount=type=cache,target=/var/cache/own --mount=source=src,target=/mnt/src python3 - <<PYTHON > ran; sleep 1000 &
import os
print("$WHO ${BASH_VERSION:+bash}", *sorted(os.listdir("/mnt/src")), os.getcwd(), open("/var/cache/own/x", "w").write("x"))
PYTHON
USER user
RUN <<SCRIPT
#!/usr/bin/env python3
print("printed é")
open("/home/user/script", "w")
SCRIPT
EXPOSE 80
ENTRYPOINT ["greet"]
CMD an argument
RUN greet > /tmp/last
"#;

/// The steps that the latest build of this name ran, and those that it found cached.
fn steps(server: &Server, name: &str) -> (u64, u64) {
    let builds = server.get("/builds?page_size=1000");
    let build = builds["builds"].as_array().unwrap().iter().rfind(|it| it["names"][0] == name).unwrap();
    (build["steps_run"].as_u64().unwrap(), build["steps_cached"].as_u64().unwrap())
}

fn begin(server: &Server, name: &str, instructions: &str, mut more: Value) -> Value {
    (more["names"], more["dockerfile"]) = (json!([name]), json!(format!("FROM base\n{instructions}")));
    server.call("POST /builds", more).ok()
}

#[test]
fn a_dockerfile_as_people_write_it_builds_and_a_change_reruns_only_what_follows_it() {
    let (server, shop) = (server(), Workshop::new());
    shop.sh("small tools; push tools; mkdir -p app/src inner; echo packed > inner/file; chmod 700 .; tar -cjf app/pack.tar.bz2 --no-recursion . inner inner/file; ln -s src/a.txt app/link");
    for (path, content) in [
        ("src/a.txt", "a"),
        ("src/b.txt", "b"),
        ("src/c.log", ""),
        ("keep.log", ""),
        (".dockerignore", "**/*.log\r\n!keep.log\r\nDockerfile"),
    ] {
        shop.write(&format!("app/{path}"), content);
    }
    let build = |dockerfile: &str| {
        shop.write("app/Dockerfile", &format!("\u{feff}{}", dockerfile.replace('\n', "\r\n")));
        shop.build(
            server,
            &format!(
                "written --file app/Dockerfile --build-arg TOOLS={} --build-arg WHO=ann",
                image("tools")
            ),
        )
    };
    let first = build(DOCKERFILE);
    assert!(first.stderr.contains("[step 10/11] RUN <<SCRIPT\nprinted é\n"), "{}", first.stderr);
    let first = first.ok();
    assert_eq!(steps(server, "written"), (13, 0));

    let sandbox = server.create(json!({ "template": "written" }));
    let script = "greet; pwd; echo ${WHO:-gone}; cat ran /tmp/last added/inner/file; sudo cat added/redirect; echo
        stat -c '%n %U %a' *.txt ~/script; stat -c %u:%g /opt/out/sub/made; find all /var/cache/own /mnt/src -printf '%p%l\n' 2> /dev/null | sort";
    let expected = [
        "hello ann, user\n/srv/app\ngone\nann bash a.txt b.txt /srv/app 1\nhello ann, user\npacked\nhello",
        "a.txt user 640\nb.txt user 640\n/home/user/script user 644\n5:6",
        "all\nall/.dockerignore\nall/keep.log\nall/linksrc/a.txt\nall/pack.tar.bz2\nall/src\nall/src/a.txt\nall/src/b.txt",
    ];
    assert_eq!(sandbox.sh(script), expected.join("\n"));
    server.cli(&["cp", &format!("{}:a.txt", sandbox.id), &format!("{}:~", sandbox.id)]).ok();
    assert_eq!(sandbox.sh("cat /home/user/a.txt"), "a");
    let template = server.get("/templates/written");
    assert_eq!(
        (&template["entrypoint"], &template["cmd"]),
        (&json!(["greet"]), &json!(["/bin/bash", "-ec", "an argument"]))
    );

    shop.write("app/src/c.log", "ignored, and so no change");
    assert_eq!((build(DOCKERFILE).ok(), steps(server, "written")), (first.clone(), (0, 13)));
    assert_ne!(build(&DOCKERFILE.replace("/tmp/last", "/tmp/other")).ok(), first);
    assert_eq!(steps(server, "written"), (1, 12));
    // Only the copy of the whole context reads this file, and the build now stops at the next step.
    shop.write("app/keep.log", "changed");
    build(&DOCKERFILE.replace("--from=tools /out", "--from=tools /none"))
        .fails(1, "line 19: the source has no \"/none\"");
    assert_eq!(steps(server, "written"), (2, 5));
    build(&DOCKERFILE.replace("EXPOSE 80", "ONBUILD RUN true"))
        .fails(1, "app/Dockerfile: line 36: ONBUILD is not supported");
    build(&DOCKERFILE.replace("missing*", "src/c.log"))
        .fails(1, "line 17: the context has no \"src/c.log\", or .dockerignore");
}

#[test]
fn equal_builds_run_once_and_creates_wait_for_them() {
    let (server, grant) = (Server::shared(), json!({ "grant": { "allow": [{ "host": "api.test" }] } }));
    let count = rounds(32);
    let instructions =
        "RUN curl -s api.test/merged/begun > ~/built; curl -s api.test/download/1/merged > /dev/null";
    let (upstream, barrier) = (Upstream::shared(), std::sync::Barrier::new(count + 1));
    let ids: Vec<_> = thread::scope(|scope| {
        let rollout = || {
            let build = begin(server, "merged", instructions, grant.clone());
            barrier.wait();
            assert_eq!(server.create(json!({ "template": "merged" })).sh("cat built"), "hello");
            build["id"].clone()
        };
        let rollouts: Vec<_> = (0..count).map(|_| scope.spawn(rollout)).collect();
        barrier.wait();
        until("the step to run", || upstream.count("GET /merged/begun") > 0);
        assert_eq!(server.send("GET /templates/merged", &[], "").code(), "template_not_found");
        // It differs, and shares the step.
        let other = begin(server, "merged:other", &format!("{instructions}\nENV A=b"), grant.clone());
        let child =
            server.call("POST /builds", json!({ "names": ["child"], "dockerfile": "FROM merged" })).ok();
        (0..coppice_tests::STAGES).for_each(|_| upstream.release("/download/1/merged"));
        assert_eq!(finish(server, &other)["steps_cached"], 1);
        assert_eq!(finish(server, &child)["state"], "ready");
        rollouts.into_iter().map(|rollout| rollout.join().unwrap()).collect()
    });
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    assert_eq!(upstream.count("GET /merged/begun"), 1);
}

#[test]
fn steps_are_behind_the_gate_and_leave_nothing_of_it_in_the_template() {
    let (server, fetch) = (
        server(),
        "RUN curl -fsS https://api.test/private/build > ~/fetched && echo $BUILD_TOKEN >> ~/fetched",
    );
    let denied = finish(server, &begin(server, "gated", fetch, json!({})));
    assert_failed(&denied, "build_failed", "line 2: the command exited with 6. The gate denied api.test");
    assert_eq!(server.call("POST /sandboxes", json!({ "template": "gated" })).code(), "template_not_found");

    server.set_secret("build --host api.test --as bearer", &TOKEN);
    let grant = json!({ "grant": { "allow": [{ "host": "api.test", "secret": "build" }] } });
    let offline =
        finish(server, &begin(server, "gated", &fetch.replace("RUN", "RUN --network=none"), grant.clone()));
    assert_failed(&offline, "build_failed", "exited with 6");
    begin(server, "gated", fetch, grant);
    let sandbox = server.create(json!({ "template": "gated" }));
    assert_eq!(
        sandbox.sh("cat fetched; echo ${BUILD_TOKEN:-none}; curl -s https://api.test || echo $?"),
        "hellocoppice-placeholder\nnone\n6"
    );
    let base = server.create(json!({}));
    assert_eq!(server.cli(&["diff", &base.id, &sandbox.id]).ok(), "A /home/user/fetched");
}

#[test]
fn names_move_at_once_and_sandboxes_outlive_their_version() {
    let mut server = started();
    let version =
        |server: &Server, template: &str| server.create(json!({ "template": template })).sh("cat version");
    let build = |number| {
        finish(&server, &begin(&server, "moving", &format!("RUN echo {number} > ~/version"), json!({})))["template"].take()
    };
    let (first, old) = (build(1), server.create(json!({ "template": "moving" })));
    server.cli(&["template", "tag", "moving", "team/moving:v1"]).ok();
    assert_ne!(build(2), first);
    assert_eq!(["moving:latest", "team/moving:v1"].map(|name| version(&server, name)), ["2", "1"]);

    // The name stays as it is while a build runs, and after that is cancelled.
    let slow = begin(&server, "moving", "RUN echo begun; sleep 1000", json!({}));
    let slow = slow["id"].as_str().unwrap();
    let mut log = coppice_tests::Child::spawn(&mut server.command(&["template", "logs", slow]));
    while log.line() != "begun" {}
    assert_eq!(version(&server, "moving"), "2");
    assert_failed(
        &server.call(&format!("POST /builds/{slow}/cancel"), json!({})).ok(),
        "build_cancelled",
        "cancelled",
    );

    server.cli(&["template", "rm", "team/moving:v1"]).ok();
    server.cli(&["template", "prune"]).ok();
    assert_eq!(
        server.send(&format!("GET /templates/{}", first.as_str().unwrap()), &[], "").code(),
        "template_not_found"
    );
    assert_eq!((old.sh("cat version"), &old.inspect()["template_id"]), ("1".into(), &first));
    old.post("/pause");

    until("the pager, its mount and the paused sandbox to be left", || holdings(&server).len() == 3);
    let (killed, old) = (begin(&server, "never", "RUN sleep 1000", json!({})), old.keep());
    until("the step's VM", || holdings(&server).len() == 5);
    server.stop(Signal::KILL);
    server.start();
    assert_failed(&finish(&server, &killed), "build_cancelled", "the server stopped");
    until("the step's VM to go", || holdings(&server).len() == 3);
    let old = server.own(&old);
    old.post("/resume");
    assert_eq!([old.sh("cat version"), version(&server, "moving")], ["1", "2"]);
    assert_eq!(server.call("POST /store/verify", json!({})).ok()["problems"], json!([]));

    drop(old);
    server.cli(&["template", "rm", "moving"]).ok();
    server.cli(&["template", "prune"]).ok();
    assert_eq!(server.get("/store")["stored_bytes"], 0);
}

#[test]
fn a_start_command_is_warm_in_every_sandbox_and_each_shape_is_prepared_once() {
    let (server, shop) = (server(), Workshop::new());
    let serve = "curl -s http://api.test/started/$KIND; sleep 2; exec python3 -m http.server 8000";
    shop.write("Dockerfile", &format!("FROM base\nENV KIND=warm\nCMD {serve}"));
    shop.build(
        server,
        "warm --file Dockerfile --start-entrypoint --ready-port 8000 --allow api.test --memory 256m",
    )
    .ok();
    let starts = || Upstream::shared().count("GET /started/warm");
    let check = |request: Value, expected: &str| {
        let sandbox = server.create(request);
        assert_eq!(
            sandbox.sh("curl -so /dev/null -w '%{http_code} ' localhost:8000; curl -s api.test || nproc"),
            expected
        );
        assert_eq!(sandbox.call("GET /processes", json!({})).ok()["processes"][0]["id"], "g1pstart");
        sandbox.inspect()["memory_bytes"].take()
    };
    assert_eq!((check(json!({ "template": "warm" }), "200 1"), starts()), (json!(256 << 20), 1));
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| check(json!({ "template": "warm", "cpus": 2 }), "200 2"))))
    });
    assert_eq!(starts(), 2);

    let failing = |more| finish(server, &begin(server, "cold", "", more));
    assert_failed(
        &failing(json!({ "start": ["sh", "-c", "echo broken; exit 3"], "ready_port": 1234 })),
        "start_failed",
        "exited with 3\nthe start command printed:\nbroken",
    );
    assert_failed(
        &failing(json!({ "ready": ["false"], "ready_timeout_seconds": 1 })),
        "start_failed",
        "not ready within 1 s",
    );
    assert_eq!(server.send("GET /templates/cold", &[], "").code(), "template_not_found");
}

#[test]
fn containers_under_compose_talk_in_a_sandbox_and_in_its_fork_and_pass_the_gate() {
    const COMPOSE: &str = r#"
services:
  web:
    image: small
    container_name: web
    command: sh -c 'busybox mkdir /www; busybox httpd -f -h /www -p 80'
    ports: ["8080:80"]
  client:
    image: small
    container_name: client
    command: sh -c 'while :; do busybox wget -qO /new http://web/said && busybox mv /new /heard; busybox sleep 1; done'
"#;
    let (registry, port) = Registry::shared().basic.split_once(':').unwrap();
    let allow =
        json!([{ "host": "api.test" }, { "host": registry, "ports": [port.parse::<u16>().unwrap()] }]);
    let sandbox = server().create(json!({ "template": "docker", "grant": { "allow": allow } }));
    Workshop::new().sh("small contained; push contained");
    sandbox.put("app/docker-compose.yml", COMPOSE.replace("small", &format!("{registry}:{port}/contained")));
    sandbox.put("ca.crt", Registry::shared().certificate());
    sandbox.sh(&format!(
        "sudo install -D ca.crt /etc/docker/certs.d/{registry}:{port}/ca.crt
        docker login --username ann --password sesame {registry}:{port}; cd app; docker compose up --detach"
    ));
    let talk = |word: &str| {
        format!("docker exec web sh -c 'echo {word} > /www/said'
            timeout 100 docker exec client sh -c 'until busybox grep -s {word} /heard; do busybox sleep 0.5; done'; curl -s localhost:8080/said")
    };
    assert_eq!(sandbox.sh(&talk("parent")), "parent\nparent");
    let fuse = "mkdir lower upper work mount; echo served > lower/file; fuse-overlayfs -o lowerdir=lower,upperdir=upper,workdir=work mount";
    sandbox.sh(fuse);

    let fork = &sandbox.fork(1)[0];
    assert_eq!(fork.sh(&talk("fork")), "fork\nfork");
    assert_eq!(sandbox.sh("docker exec client cat /heard"), "parent");
    assert_eq!(printed(fork, &["cat", "mount/file"]), "served");
    let reach = "docker exec client sh -c 'busybox wget -qO - http://api.test/contained; busybox wget -qO - http://other.test || echo , refused'";
    assert_eq!(fork.sh(reach), "hello, refused");
    let decided = |start: &str, host: &str| {
        fork.decisions().iter().any(|it| it.starts_with(start) && it.contains(host))
    };
    assert!(decided("allow", "api.test") && decided("deny", "other.test"), "{:?}", fork.decisions());
}
