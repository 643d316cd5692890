//! Recordings, and replaying them.

use super::{PAGE_SIZE, all_pages, remove_each};
use crate::{
    args::{Format, RecordingsCommand},
    client::{Answer, Client},
    output,
};
use anyhow::Result;
use coppice_proto::{Fault, api::*};

pub async fn manage(mut client: Client, command: RecordingsCommand) -> Result<i32> {
    match command {
        RecordingsCommand::Ls(format) => {
            let recordings = all_pages(async |page_token| {
                let page = client
                    .list_recordings(ListRecordingsRequest { page_size: PAGE_SIZE, page_token })
                    .await
                    .answer()?;
                Ok((page.recordings, page.next_page_token))
            });
            output::show(
                format,
                &RecordingList { recordings: recordings.await?, next_page_token: None },
                |list| {
                    let row = |it: &Recording| {
                        [
                            it.id.clone(),
                            it.snapshot.clone(),
                            output::time(&it.created_at),
                            output::time(&it.expires_at),
                        ]
                    };
                    output::table(["ID", "SNAPSHOT", "CREATED", "EXPIRES"], list.recordings.iter().map(row))
                },
            )?
        }
        RecordingsCommand::Inspect { recording, format } => {
            output::show(format, &client.get_recording(RecordingRef { recording }).await.answer()?, |it| {
                output::table(
                    ["STEP", "CALL"],
                    (1..).zip(&it.steps).map(|(number, step)| [format!("{number}"), step.clone()]),
                )
            })?
        }
        RecordingsCommand::Rm { recordings } => {
            return remove_each(client, recordings, async |client, recording| {
                client.delete_recording(RecordingRef { recording }).await.answer()
            })
            .await;
        }
    }
    Ok(0)
}

pub async fn replay(mut client: Client, recording: String, runs: u32, format: Format) -> Result<i32> {
    let (mut stream, mut varied) =
        (client.replay(ReplayRequest { recording, runs: Some(runs) }).await.answer()?, 0);
    while let Some(run) = stream.message().await.map_err(Fault::from)? {
        output::show_item(format, &run, |run| draw(run, runs == 1))?;
        varied = run.varied;
    }
    Ok((varied > 0).into())
}

fn draw(run: &ReplayRun, in_full: bool) -> String {
    let describe = |it: &Divergence| {
        let (place, Divergence { recorded, replayed, kind, .. }) =
            (format!("step {} ({})", it.step, output::clip(&it.description, 80)), it);
        match &**kind {
            "outcome" => {
                output::one_line(&format!("{place} gave {replayed}, and was recorded with {recorded}")) + "\n"
            }
            "request" => {
                output::one_line(&format!("{place} asked for {replayed}, which was not recorded")) + "\n"
            }
            _ if in_full => {
                let sides = output::exact("Recorded", recorded) + &output::exact("Replayed", replayed);
                format!("{} has another {}\n{sides}", output::one_line(&place), output::one_line(kind))
            }
            _ => output::one_line(&format!("{place} has another {kind}")) + "\n",
        }
    };
    let mut text = match &run.divergence {
        Some(first) => format!("run {}: {}", run.run, describe(first)),
        None => format!("run {}: as recorded\n", run.run),
    };
    if let Some(variation) = run.variation.as_ref().filter(|_| run.variation != run.divergence) {
        text += &format!("run {}: then {}", run.run, describe(variation));
    }
    if let Some(verdict) = &run.verdict {
        text += &format!(
            "{}: the outcome differed in {} of {} runs\n",
            output::one_line(verdict),
            run.varied,
            run.run
        );
    }
    text
}
