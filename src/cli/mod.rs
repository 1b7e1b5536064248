//! The command line, with a file for each command.

mod bench;
mod check;
mod completions;
mod doctor;
mod down;
mod failure;
mod forget;
mod genkey;
mod hand_over;
mod hosts;
mod init;
mod logger;
mod metrics;
mod migrate;
mod ping;
mod reload;
mod run;
mod select;
mod status;
mod text;
mod top;
mod wait;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use log::LevelFilter;

use self::failure::{Exit, Failure, Outcome};

/// IP over RDMA reliable connections
///
/// rctun carries IPv4 and IPv6 between hosts over InfiniBand, RoCE or iWARP, through a TUN
/// interface. With no command, it shows the status of every interface.
#[derive(Parser)]
#[command(name = "rctun", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// What to log: error, warn, info, debug or trace
    #[arg(long, global = true, env = "RCTUN_LOG", value_name = "LEVEL", default_value = "info")]
    #[arg(hide_env_values = true, display_order = 100)]
    log_level: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Args),
    Run(run::Args),
    Down(down::Args),
    Check(check::Args),
    Status(status::Args),
    Ping(ping::Args),
    Wait(wait::Args),
    Reload(reload::Args),
    Hosts(hosts::Args),
    Forget(forget::Args),
    Top(top::Args),
    Metrics(metrics::Args),
    Doctor(doctor::Args),
    Bench(bench::Args),
    Genkey(genkey::Args),
    Completions(completions::Args),
    #[command(hide = true)]
    HandOver(hand_over::Args),
    #[command(hide = true)]
    Migrate(migrate::Args),
}

fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Init(args) => init::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Down(args) => down::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Ping(args) => ping::run(&args),
        Command::Wait(args) => wait::run(&args),
        Command::Reload(args) => reload::run(&args),
        Command::Hosts(args) => hosts::run(&args),
        Command::Forget(args) => forget::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Metrics(args) => metrics::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Genkey(args) => genkey::run(&args),
        Command::Completions(args) => completions::run(&args),
        Command::HandOver(args) => hand_over::run(&args),
        Command::Migrate(args) => migrate::run(&args),
    }
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // There is nowhere left to report a failure to print.
            let _ = error.print();
            return if error.use_stderr() { Exit::Usage.into() } else { ExitCode::SUCCESS };
        }
    };
    logger::install(cli.log_level.max(LevelFilter::Error));
    let code = match dispatch(cli.command.unwrap_or(Command::Status(status::Args::default()))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            log::error!("{}", failure.message);
            failure.exit.into()
        }
    };
    log::logger().flush();
    code
}
