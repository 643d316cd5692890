//! Dockerfiles as people write them, and the plans that they make.

use coppice_images::{
    Config,
    dockerfile::{Action, Dockerfile, State},
};

/// The last stage's steps, one to a line, and its settings.
fn plan(text: &str) -> Result<(Vec<String>, Config), String> {
    let planned = || {
        let file = Dockerfile::parse(text, &[("GIVEN".into(), "yes".into())].into())?;
        let mut state = State::from(Config { cmd: vec!["inherited".into()], ..Config::default() });
        file.plan(*file.needed(None)?.last().unwrap(), &mut state).map(|steps| (steps, state.config))
    };
    let (steps, config) = planned().map_err(|error| error.to_string())?;
    let describe = |action| match action {
        Action::Run { run, sources, .. } if sources.is_empty() => {
            format!("{}{}", run.argv.join("|"), run.script)
        }
        Action::Run { run, sources, .. } => format!("{} {sources:?}", run.mounts[0].target),
        Action::Copy(copy, source) => format!("{source:?} {} -> {}", copy.paths.join("|"), copy.destination),
        Action::MakeDirectory(it) => format!("{} for {}", it.path, it.user),
    };
    Ok((steps.into_iter().map(|step| describe(step.action)).collect(), config))
}

#[track_caller]
fn check(instructions: &str, steps: &[&str]) {
    let text = format!("FROM a AS one\nFROM b\n{instructions}");
    let saved_on_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for text in [text, saved_on_windows] {
        assert_eq!(plan(&text).unwrap().0, steps);
    }
}

#[test]
fn lines_join_past_comments_and_blanks() {
    check("  run a \\ \n# note\n\n  && b # c\nRun [\"x\", \\\n\"$y\"]", &["/bin/sh|-c|a   && b # c", "x|$y"]);
    check(
        "SHELL [\"bash\", \"-ec\"]\nRUN [ -e x ]\nRUN echo $((1 << n)) '<<A' <<<b",
        &["bash|-ec|[ -e x ]", "bash|-ec|echo $((1 << n)) '<<A' <<<b"],
    );
    assert_eq!(plan("# syntax=x\n# escape=`\nFROM a\nRUN a\\b `\nc").unwrap().0, ["/bin/sh|-c|a\\b c"]);
}

#[test]
fn heredocs_can_open_anywhere_in_a_line() {
    check("RUN <<EOF\n# kept\n\na \\\nEOF\nRUN b", &["/bin/sh|-c|# kept\n\na \\\n", "/bin/sh|-c|b"]);
    check("RUN <<-'X'\n\t#!/bin/python\n\tX", &["#!/bin/python\n"]);
    check(
        "RUN cat <<A >a && cat << \"B\" >b\n1\nA\n2\nB",
        &["/bin/sh|-c|cat <<A >a && cat << \"B\" >b\n1\nA\n2\nB"],
    );
    check(
        "ARG v=1\nCOPY <<a <<\"b\" /etc\n'$v'\na\n$v\nb",
        &[r#"Text("'1'\n") a -> /etc/"#, r#"Text("$v\n") b -> /etc/"#],
    );
}

#[test]
fn copies_and_mounts_find_their_sources() {
    check(
        "USER 7\nWORKDIR /a\nWORKDIR b\nCOPY x y ..\nCOPY --from=ONE --link [\"it's\", \"z\"]\nCOPY --from=c:1 /x .\nADD https://h/f.tgz?q /o",
        &[
            "/a for 7",
            "/a/b for 7",
            "Context x|y -> /a/",
            "Disk(Stage(0)) it's -> /a/b/z",
            r#"Disk(Image("c:1")) /x -> /a/b/"#,
            r#"Url("https://h/f.tgz?q", None) f.tgz -> /o"#,
        ],
    );
    check(
        "RUN --mount=type=cache,target=c --mount=from=0,dst=/s --mount=target=. x",
        &["/c [None, Some(Disk(Stage(0))), Some(Context)]"],
    );
}

#[test]
fn arguments_have_scopes_and_env_outlasts_them() {
    let text = "ARG G=1 H=2\nFROM a\nARG G GIVEN=no TARGETARCH\nENV A=$G$H B=\"$GIVEN x\" C=$A\nENV D a \"b\"\nENV PATH=/$TARGETARCH:$PATH\nARG A=later\nENV E=$A\nENTRYPOINT e";
    let config = plan(text).unwrap().1;
    let values: Vec<_> = config.env.values().map(|value| value.split(':').next().unwrap()).collect();
    assert_eq!(values, ["1", "yes x", "", "a b", "later", "/amd64"]);
    assert_eq!((config.entrypoint.join(" "), config.cmd), ("/bin/sh -c e".into(), vec![]));
}

#[test]
fn only_the_stages_that_a_target_reads_are_needed() {
    let text = "ARG V=x\nFROM a AS x\nFROM --platform=linux/arm64 b AS arm\nFROM b AS unused\nCOPY . .\nFROM $V AS y\nFROM c\nRUN --mount=from=y,target=/y true";
    let file = Dockerfile::parse(text, &Default::default()).unwrap();
    assert_eq!((file.needed(None).unwrap(), file.reads_context(None).unwrap()), (vec![0, 3, 4], false));
    assert!(file.reads_context(Some("unused")).unwrap() && file.needed(Some("none")).is_err());
}

#[test]
fn what_is_not_supported_is_refused_with_its_line() {
    let trimming = format!("ENV a={}\nENV b={}", "a".repeat(1000), "${a##*}".repeat(1000));
    let doubling = format!("ENV a=aa\n{}", "ENV a=$a$a\n".repeat(40));
    for (instructions, refusal) in [
        ("ONBUILD RUN x", "line 3: ONBUILD is not supported"),
        ("RUN a \\\n b\nRUNN x", "line 5: \"RUNN\" is not an instruction"),
        ("COPY --parents a b", "line 3: COPY --parents is not supported"),
        ("RUN --security=insecure x", "line 3: RUN --security is not"),
        ("RUN --mount=type=secret,id=a x", "line 3: no secret enters a build"),
        ("ADD https://h/a.git#main /a", "line 3: ADD of a git repository"),
        ("FROM --platform=linux/arm64 a", "line 3: sandboxes run linux/amd64"),
        ("COPY --chmod=u+x a b", "line 3: --chmod takes octal"),
        ("COPY --from=0 a b", "line 3: 0 is not an earlier stage"),
        ("COPY a", "line 3: COPY takes 1 to 256 sources and a destination"),
        ("ENV a=b c", "line 3: write ENV NAME=VALUE"),
        ("RUN <<EOF\nx", "line 3: no line closes the heredoc EOF"),
        ("RUN a\rRUN b", "line 3: it has a lone CR"),
        (&trimming, "line 4: the Dockerfile expands to over"),
        (&doubling, "line 20: a word is over the limit"),
    ] {
        let found = plan(&format!("FROM a\n\n{instructions}")).unwrap_err();
        assert!(found.starts_with(refusal), "{found}");
    }
    assert_eq!(plan("# nothing").unwrap_err(), "line 1: the Dockerfile has no FROM");
}
