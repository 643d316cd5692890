//! The command line.

mod agents;
mod approvals;
mod audit;
mod farm;
mod fleet;
mod gate;
mod grants;
mod mcp;
mod policy;
mod sandboxes;
mod storage;
mod teams;
mod templates;
mod tools;

pub use agents::AgentCommand;
pub use approvals::{ApprovalsCommand, ReviewOptions};
pub use audit::AuditCommand;
pub use farm::{FarmOptions, RecordingsCommand, StepOptions, SubmitOptions, TaskCommand};
pub use fleet::{ConfigFile, NodesCommand, PlacementOptions};
pub use gate::{CaCommand, LoginOptions, SecretCommand};
pub use grants::{CheckOptions, GrantCommand, HistoryCommand};
pub use mcp::McpOptions;
pub use policy::{PolicyCommand, PricesCommand};
pub use sandboxes::{Boot, CommandOptions, CreateOptions, ExecOptions, Reach, ShapeOptions};
pub use storage::{SnapshotsCommand, StoreCommand, VolumeCommand};
pub use teams::{KeyCommand, KeyOptions, Limit, QuotaOptions, TeamCommand, UsageOptions};
pub use templates::{BuildOptions, HintOptions, PoolCommand, TemplateCommand};
pub use tools::{CallOptions, ToolCommand, ToolServerOptions};

use crate::units;
use clap::{Args, Parser, Subcommand};
use std::{net::SocketAddr, path::PathBuf, time::Duration};

/// A self-hosted sandbox cloud for AI agents: microVMs that fork and rewind, behind a gate.
#[derive(Parser)]
#[command(
    name = "coppice",
    version,
    after_help = "Client commands use COPPICE_URL and COPPICE_API_KEY, or else the local server's own files. \
                  COPPICE_TEAM picks one of a token's teams, and COPPICE_CA_FILE the authority of an https URL."
)]
pub struct Arguments {
    /// The local server's data directory [default: ~/.local/share/coppice]
    #[arg(long, global = true, env = "COPPICE_DATA_DIR", value_name = "DIR", display_order = 100)]
    pub data_dir: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the whole service on this machine. Ctrl-C pauses its sandboxes and stops it
    Up {
        /// [default: 127.0.0.1:7700]
        #[arg(long, value_name = "ADDRESS:PORT")]
        listen: Option<String>,
        #[command(flatten)]
        server: ServerOptions,
    },
    /// Run one replica of a cluster's control plane
    Server(ConfigFile),
    /// Run a cluster's sandboxes on this machine. They keep running when it stops
    Node(ServerOptions),
    /// Copy a stopped single machine's data directory, or a backup, to a cluster's empty database and its store
    #[command(visible_alias = "restore")]
    Migrate {
        #[command(flatten)]
        file: ConfigFile,
        /// The backup or data directory. Default: --data-dir
        #[arg(value_name = "DIR")]
        folder: Option<PathBuf>,
    },
    /// Copy a cluster's catalog and store, but not its master key, to a directory that `restore` takes
    Backup {
        #[command(flatten)]
        file: ConfigFile,
        /// A new or empty directory
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Copy the store here. DIR then gets only the catalog
        #[arg(long, value_name = "s3://BUCKET/PREFIX")]
        store: Option<String>,
    },
    /// Print export lines that point Coppice's and E2B's clients at the local server
    Env,
    /// Show what this host can do, and the fix for what it cannot
    Doctor {
        /// Also boot, snapshot and fork a sandbox, and pass its gate
        #[arg(long)]
        self_test: bool,
        #[command(flatten)]
        server: ServerOptions,
    },
    /// Create a sandbox, run a command in it, and remove it
    Run {
        #[command(flatten)]
        create: CreateOptions,
        #[command(flatten)]
        exec: ExecOptions,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        argv: Vec<String>,
    },
    /// Create a sandbox and print its id
    Create(CreateOptions),
    /// Run a command in a sandbox
    Exec {
        #[command(flatten)]
        exec: ExecOptions,
        /// Set a variable for this command
        #[arg(short, long, value_name = "K=V", value_parser = units::pair)]
        env: Vec<(String, String)>,
        sandbox: String,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        argv: Vec<String>,
    },
    /// Open a login shell in a sandbox
    Shell {
        /// A name or number, with an optional :GROUP
        #[arg(short, long)]
        user: Option<String>,
        sandbox: String,
    },
    /// Copy a file or directory. Either side may be SANDBOX:PATH, and SRC/. means its contents
    Cp {
        /// Whose permissions apply in the sandbox
        #[arg(short, long)]
        user: Option<String>,
        #[arg(value_name = "SRC")]
        source: String,
        #[arg(value_name = "DST")]
        destination: String,
    },
    /// List sandboxes
    Ls(Format),
    /// Watch what the running sandboxes use, until you press q. In a pipe, it prints once
    Top(TopOptions),
    /// Show a sandbox
    Inspect {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a sandbox's console and lifecycle events, or follow one process's output
    Logs {
        sandbox: String,
        /// Follow this command's output in place of the log
        #[arg(long, value_name = "ID")]
        process: Option<String>,
        /// Start this many bytes into the process's output
        #[arg(long, requires = "process")]
        offset: Option<u64>,
    },
    /// Remove sandboxes. Their snapshots stay
    Rm {
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Pass TCP connections from this machine to a sandbox's port, until Ctrl-C
    Forward {
        sandbox: String,
        /// LOCAL is on 127.0.0.1 unless an address comes before it, and 0 takes a free port
        #[arg(required = true, value_name = "[ADDRESS:]LOCAL:PORT", value_parser = units::forwarding)]
        ports: Vec<(SocketAddr, u16)>,
    },
    /// Print the URL of a sandbox's HTTP port. That of a private port carries a token
    Expose {
        sandbox: String,
        port: u16,
        /// Let anyone who can reach the server reach this port
        #[arg(long, conflicts_with_all = ["private", "ttl"])]
        public: bool,
        /// Make a public port private again
        #[arg(long)]
        private: bool,
        /// How long the token lasts [default: 1d]
        #[arg(long, value_name = "TIME", value_parser = units::duration)]
        ttl: Option<Duration>,
        #[command(flatten)]
        format: Format,
    },
    /// Take a snapshot of RAM and disk, and print its id
    Snapshot {
        sandbox: String,
        /// A name to use in place of its id
        #[arg(long)]
        name: Option<String>,
        /// Return before the snapshot is durable
        #[arg(long)]
        no_wait: bool,
        /// Flush the guest's files and leave its RAM out. Sandboxes boot from such a snapshot
        #[arg(long)]
        disk_only: bool,
        /// Remove the snapshot after this long [default: never]
        #[arg(long, value_name = "TIME", value_parser = units::duration)]
        ttl: Option<Duration>,
    },
    /// List, show, keep or remove snapshots
    #[command(subcommand)]
    Snapshots(SnapshotsCommand),
    /// Make new sandboxes from one's present state, and print their ids
    Fork {
        sandbox: String,
        /// How many
        #[arg(short = 'n', long, default_value_t = 1)]
        count: u32,
        /// A grant that allows no more than the parent's [default: the parent's]
        #[arg(long, value_name = "FILE")]
        grant: Option<PathBuf>,
        /// Let the forks read, and hold their other calls until one of them is committed
        #[arg(long)]
        speculative: bool,
    },
    /// Run a speculative fork's held calls and list them, and abandon its siblings
    Commit {
        #[arg(value_name = "FORK")]
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Put a sandbox back at a snapshot. What it did to the world stays done
    Rewind {
        sandbox: String,
        #[arg(required_unless_present = "turn")]
        snapshot: Option<String>,
        /// Go back to the end of this turn instead
        #[arg(long, value_name = "N", conflicts_with = "snapshot")]
        turn: Option<u64>,
        #[command(flatten)]
        boot: Boot,
    },
    /// Store a sandbox and free its VM
    Pause {
        sandbox: String,
        /// Flush the guest's files and leave its RAM out, so that it boots when it is resumed
        #[arg(long)]
        disk_only: bool,
    },
    /// Run a paused sandbox again
    Resume {
        sandbox: String,
        #[command(flatten)]
        boot: Boot,
    },
    /// Draw a sandbox's tree of snapshots and forks
    Tree {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the files added (A), changed (C) and removed (D) between two snapshots or sandboxes
    Diff {
        #[arg(value_name = "A")]
        from: String,
        #[arg(value_name = "B")]
        to: String,
        /// Compare only this file or directory
        #[arg(long)]
        path: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Host agents, which hold no process while they wait
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Run commands over groups of sandboxes, from a durable queue
    #[command(subcommand)]
    Task(TaskCommand),
    /// Run a command to its end, or take its result from the sandbox's step cache
    Step(StepOptions),
    /// Do a recording's steps again with the outside switched off. Exits with 1 if an outcome varies
    Replay {
        recording: String,
        /// How many times to run it
        #[arg(long, value_name = "N", default_value_t = 1)]
        runs: u32,
        #[command(flatten)]
        format: Format,
    },
    /// List, show or remove recordings
    #[command(subcommand)]
    Recordings(RecordingsCommand),
    /// Build, list, name or remove templates
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Keep sandboxes warm, so that creates are instant
    #[command(subcommand)]
    Pool(PoolCommand),
    /// Say what will soon be created or resumed, so that it is warmed meanwhile
    Hint(HintOptions),
    /// Keep disks that outlive sandboxes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Measure, collect or verify the stored data
    #[command(subcommand)]
    Store(StoreCommand),
    /// Show, check or change what a sandbox may reach
    #[command(subcommand)]
    Grant(GrantCommand),
    /// Set, test or roll back the team's policy, which bounds every grant
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Clear the labels of what a sandbox or key has read
    #[command(subcommand)]
    History(HistoryCommand),
    /// Show what is spent of each budget that a sandbox spends from
    Budget {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Show or set what models cost
    #[command(subcommand)]
    Prices(PricesCommand),
    /// List, approve or deny the calls that wait
    #[command(subcommand)]
    Approvals(ApprovalsCommand),
    /// Register MCP servers, and list or call their tools
    #[command(subcommand)]
    Tool(ToolCommand),
    /// Offer sandboxes, forks and rewinds to an agent, as an MCP server on stdin and stdout
    Mcp(McpOptions),
    /// Manage teams and their quotas, and what the sandboxes of E2B's clients may reach
    #[command(subcommand)]
    Team(TeamCommand),
    /// Make, list or revoke API keys
    #[command(subcommand)]
    Key(KeyCommand),
    /// List, add, drain or remove a cluster's nodes
    #[command(subcommand)]
    Nodes(NodesCommand),
    /// Show how long sandboxes ran, with their CPU-time and memory-time
    Usage(UsageOptions),
    /// Print the team's lifecycle events, in order. With --json, each is one line
    Events {
        /// Start after this position [default: 0, or with --follow the last]
        #[arg(long, value_name = "N")]
        after: Option<u64>,
        /// Go on with new events, through restarts of the server
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show or rotate the authority that signs the gate's certificates
    #[command(subcommand)]
    Ca(CaCommand),
    /// Keep credentials for the gate to add to requests
    #[command(subcommand)]
    Secret(SecretCommand),
    /// Read, explain, export or verify what was decided
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Print the script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command
    Man {
        /// Where they go, such as /usr/local/share/man/man1
        #[arg(value_name = "DIR")]
        folder: Option<PathBuf>,
    },
    /// The test that a node passes before it joins. The node agent starts it
    #[command(hide = true)]
    SelfTest(ServerOptions),
    /// The process that serves VMs' memory and disks. The node agent starts it
    #[command(hide = true)]
    Pager { work: PathBuf },
}

#[derive(Args)]
pub struct TopOptions {
    /// The column that comes in order
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "memory", "disk", "name"])]
    pub sort: String,
    /// Between two looks
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = units::duration)]
    pub every: Duration,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print what the REST API returns
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Default)]
pub struct ServerOptions {
    /// [default: auto, which for a cluster's node is firecracker]
    #[arg(long, value_parser = ["auto", "firecracker", "qemu"])]
    pub vmm: Option<String>,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}
