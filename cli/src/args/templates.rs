//! The command lines of templates, builds and pools.

use super::{Format, Reach, ShapeOptions};
use crate::units;
use clap::{ArgGroup, Args, Subcommand};
use std::{path::PathBuf, time::Duration};

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Build a template from an image, a Dockerfile or a tar, and print its id
    Build(Box<BuildOptions>),
    /// List templates
    Ls(Format),
    /// Show a template
    Inspect {
        template: String,
        #[command(flatten)]
        format: Format,
    },
    /// Give a template another name, or move a name to it
    Tag {
        template: String,
        #[arg(value_name = "NAME[:TAG]")]
        name: String,
    },
    /// Remove names, with their pools. Sandboxes and snapshots are not touched
    Rm {
        #[arg(required = true, value_name = "TEMPLATE")]
        templates: Vec<String>,
    },
    /// List the last 30 days' builds
    Builds(Format),
    /// Print a build's log, and follow it to its end
    Logs { build: String },
    /// Stop a build, for everyone who waits for it
    Cancel { build: String },
    /// Drop the cached layers and steps, and free what no template needs
    Prune(Format),
}

#[derive(Args)]
#[command(group = ArgGroup::new("source").args(["image", "file", "archive", "tar"]))]
pub struct BuildOptions {
    /// With --image it can be left out, which refreshes what `create --image` uses
    #[arg(value_name = "NAME[:TAG]", required_unless_present_any = ["image", "tag"])]
    pub name: Option<String>,
    /// The files that the Dockerfile can copy [default: its directory, or .]
    #[arg(conflicts_with_all = ["image", "archive", "tar"])]
    pub context: Option<PathBuf>,
    /// Pull this from its registry
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// Follow this Dockerfile, or with - the one on stdin [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "DOCKERFILE")]
    pub file: Option<PathBuf>,
    /// Load an OCI layout, as a directory or a tar, or the output of `docker save`
    #[arg(long, value_name = "PATH")]
    pub archive: Option<PathBuf>,
    /// Which of the archive's images to take
    #[arg(long = "ref", value_name = "NAME", conflicts_with_all = ["image", "file", "tar"])]
    pub wanted: Option<String>,
    /// Load a tar of a root filesystem, or with - the one on stdin
    #[arg(long, value_name = "ROOTFS")]
    pub tar: Option<PathBuf>,
    /// Another name for it
    #[arg(short, long, value_name = "NAME[:TAG]")]
    pub tag: Vec<String>,
    /// A value for an ARG. A bare name takes it from the environment
    #[arg(long, value_name = "K=V")]
    pub build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// Run the Dockerfile's steps even where they are cached, and ask registries for its images
    #[arg(long)]
    pub no_cache: bool,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub shape: ShapeOptions,
    /// A shell command, or a JSON array, that is already running in every sandbox
    #[arg(long, value_name = "CMD")]
    pub start: Option<String>,
    /// Take the image's ENTRYPOINT and CMD for --start
    #[arg(long, conflicts_with = "start")]
    pub start_entrypoint: bool,
    /// Take the snapshot once this command succeeds
    #[arg(long, value_name = "CMD")]
    pub ready: Option<String>,
    /// Take the snapshot once this port takes connections
    #[arg(long, value_name = "PORT")]
    pub ready_port: Option<u16>,
    /// [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub ready_timeout: Option<Duration>,
    /// Of the whole build [default: 2h]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub timeout: Option<Duration>,
    /// Print the build's id and return at once
    #[arg(long)]
    pub no_wait: bool,
}

#[derive(Subcommand)]
pub enum PoolCommand {
    /// Keep this many sandboxes of a template warm
    Set {
        template: String,
        /// A number, or `auto` to follow recent demand
        size: String,
        #[command(flatten)]
        shape: ShapeOptions,
    },
    /// List pools
    Ls(Format),
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).args(["template", "image", "sandbox"]))]
pub struct HintOptions {
    /// The template whose sandboxes are coming
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
    /// Or their image
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// A paused one that will be resumed
    #[arg(long)]
    pub sandbox: Option<String>,
    /// How many creates are coming [default: 1]
    #[arg(short = 'n', long)]
    pub count: Option<u32>,
    #[command(flatten)]
    pub shape: ShapeOptions,
    /// How long to keep them warm [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub ttl: Option<Duration>,
    /// Return only once the warming is done
    #[arg(long)]
    pub wait: bool,
}
