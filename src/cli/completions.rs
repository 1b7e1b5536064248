//! `rctun completions`.

use clap::CommandFactory;
use clap_complete::Shell;

use super::text::print;
use super::{Cli, Outcome};

/// Print a shell's completion script
#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "rctun", &mut script);
    print(&String::from_utf8_lossy(&script))
}
