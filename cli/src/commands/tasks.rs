//! Submitting tasks, and reading their results.

use super::{PAGE_SIZE, all_pages, build, exec::passes, remove_each, sandboxes};
use crate::{
    args::{Format, SubmitOptions, TaskCommand},
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::{Context, Result, ensure};
use coppice_proto::{Code, api::*};
use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    path::{Component, Path, PathBuf},
};

pub async fn manage(mut client: Client, command: TaskCommand) -> Result<i32> {
    match command {
        TaskCommand::Submit(options) => submit(client, *options).await?,
        TaskCommand::Ls(format) => list(client, format).await?,
        TaskCommand::Inspect { task, format } => {
            output::show(format, &client.get_task(TaskRef { task }).await.answer()?, output::fields)?
        }
        TaskCommand::Results { task, save, format } => return results(client, task, save, format).await,
        TaskCommand::Cancel { tasks } => {
            return remove_each(client, tasks, async |client, task| {
                client.cancel_task(TaskRef { task }).await.answer()
            })
            .await;
        }
    }
    Ok(0)
}

async fn submit(mut client: Client, mut options: SubmitOptions) -> Result<()> {
    let priority = options.create.placement.priority.take().unwrap_or_default();
    let sandbox = sandboxes::request(options.create)?;
    build::pull_if_missing(&mut client, sandbox.image.as_ref()).await?;
    let request = CreateTaskRequest {
        sandbox: Some(sandbox),
        argv: options.argv,
        env: Default::default(),
        timeout_ms: options.command.timeout_ms(),
        user: options.command.user,
        workdir: options.command.workdir,
        count: Some(options.count),
        priority,
        deadline_seconds: options.deadline.map(|it| it.as_secs()),
        after: options.after,
        collect: options.collect,
        max_attempts: options.max_attempts,
    };
    output::line(&client.create_task(request).await.answer()?.id)
}

async fn list(mut client: Client, format: Format) -> Result<()> {
    let tasks = all_pages(async |page_token| {
        let page = client.list_tasks(ListTasksRequest { page_size: PAGE_SIZE, page_token }).await.answer()?;
        Ok((page.tasks, page.next_page_token))
    });
    output::show(format, &TaskList { tasks: tasks.await?, next_page_token: None }, |list| {
        let row = |it: &Task| {
            let [ended, succeeded] = [it.ended, it.succeeded].map(|count| format!("{count}/{}", it.count));
            let problem = or_dash(&it.problem.as_ref().map(|it| it.code.clone()));
            [
                it.id.clone(),
                it.state.clone(),
                ended,
                succeeded,
                it.priority.to_string(),
                problem,
                output::clip(&it.command, 60),
            ]
        };
        output::table(
            ["ID", "STATE", "ENDED", "SUCCEEDED", "PRIORITY", "PROBLEM", "COMMAND"],
            list.tasks.iter().map(row),
        )
    })
}

/// It goes on through restarts of the server.
async fn results(mut client: Client, task: String, folder: Option<PathBuf>, format: Format) -> Result<i32> {
    if let Some(folder) = &folder {
        client.get_task(TaskRef { task: task.clone() }).await.answer()?;
        claim(folder, &task).with_context(|| format!("cannot save to {}", folder.display()))?;
    }
    let (mut offset, mut failures) = (0, 0);
    loop {
        let mut stream =
            client.read_results(ReadResultsRequest { task: task.clone(), offset }).await.answer();
        let fault = loop {
            let rollout = match &mut stream {
                Ok(stream) => stream.message().await.map_err(Into::into),
                Err(fault) => Err(fault.clone()),
            };
            let rollout = match rollout {
                Ok(Some(rollout)) => rollout,
                Ok(None) => break Code::Unavailable.because("the results ended early"),
                Err(fault) => break fault,
            };
            if let Some(folder) = folder.as_ref().map(|it| it.join(rollout.index.to_string())) {
                save(&mut client, &task, &rollout, &folder)
                    .await
                    .with_context(|| format!("cannot save to {}", folder.display()))?;
            }
            output::show_item(format, &rollout, draw)?;
            (offset, failures) = (rollout.next_offset, 0);
            match rollout.task.as_ref().map(|it| &*it.state) {
                Some("succeeded") => return Ok(0),
                Some("lost") => return Ok(125),
                Some(_) => return Ok(1),
                None => {}
            }
        };
        if !passes(&fault, &mut failures).await {
            return Err(fault.into());
        }
    }
}

fn draw(it: &Rollout) -> String {
    let mut facts = vec![match (&it.result, &it.cause) {
        (Some(result), _) if result.timed_out => "timed out".into(),
        (Some(result), _) if result.out_of_memory => "ran out of memory".into(),
        (Some(result), _) => format!("exited with {}", result.exit_code),
        (None, Some(cause)) => format!("{} ({})", it.state, cause.message),
        (None, None) => it.state.clone(),
    }];
    facts.extend(it.resources.map(|it| {
        format!("{:.1} s, {:.1} s of CPU, {}", it.seconds, it.cpu_seconds, show_size(it.peak_memory_bytes))
    }));
    facts.extend((it.attempts > 1).then(|| format!("attempt {}", it.attempts)));
    facts.extend(
        it.files.iter().filter_map(|file| {
            Some(format!("{} not collected: {}", file.path, file.error.as_ref()?.message))
        }),
    );
    let streams = it.result.iter().flat_map(|it| [&it.stdout, &it.stderr]).map(|text| output::indent(text));
    format!("rollout {}: {}\n{}", it.index, output::one_line(&facts.join(", ")), String::from_iter(streams))
}

/// A file that another task had left would pass for this one's.
fn claim(folder: &Path, task: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mark = folder.join(".task");
    let is_index = |it: fs::DirEntry| it.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok());
    ensure!(
        fs::read(&mark).is_ok_and(|id| id == task.as_bytes())
            || !fs::read_dir(folder)?.flatten().any(is_index),
        "it holds another task's results; remove it, or give each task its own"
    );
    Ok(fs::write(mark, task)?)
}

/// Files keep their paths under `files`, and a directory is a tar.
async fn save(client: &mut Client, task: &str, rollout: &Rollout, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    if let Some(result) = &rollout.result {
        fs::write(folder.join("stdout"), &result.stdout)
            .and(fs::write(folder.join("stderr"), &result.stderr))?;
    }
    let mut taken = HashMap::new();
    for file in rollout.files.iter().filter(|it| it.error.is_none()) {
        let mut path = folder.join("files");
        path.extend(Path::new(&file.path).components().filter(|it| matches!(it, Component::Normal(_))));
        let mut path = path.into_os_string();
        path.push(if file.is_archive { ".tar" } else { "" });
        let other = taken.insert(path.clone(), &file.path).unwrap_or(&file.path);
        ensure!(*other == file.path, "{other:?} and {:?} would be one file there", file.path);
        fs::create_dir_all(Path::new(&path).parent().unwrap_or(folder))?;
        let request = CollectedRef { task: task.into(), index: rollout.index, path: file.path.clone() };
        let (mut pieces, mut saved) = (client.read_collected(request).await.answer()?, File::create(path)?);
        while let Some(piece) = pieces.message().await.map_err(coppice_proto::Fault::from)? {
            saved.write_all(&piece.data)?;
        }
    }
    Ok(())
}
