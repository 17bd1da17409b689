//! All that reaches the terminal: results on standard output, the rest on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;
use tflite_quantize::{Error, ErrorKind, Printable, Progress, Result, check_output_path};

static CANCELLED: AtomicBool = AtomicBool::new(false);
/// How long a job has to stop by itself after Ctrl-C.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Output and resources")]
pub struct ConsoleArgs {
    /// Print the result as one JSON object on one line
    #[arg(long, global = true)]
    json: bool,
    /// Print only warnings, errors and any JSON
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Threads to use; the result does not depend on them [default: one for each core]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

pub struct Console {
    args: ConsoleArgs,
    bar: ProgressBar,
    /// An output file goes to standard output, so the result must not.
    stdout_is_taken: AtomicBool,
}

impl Console {
    pub fn new(args: ConsoleArgs) -> Self {
        // The bar draws nothing unless standard error is a terminal.
        let target =
            if args.quiet { ProgressDrawTarget::hidden } else { ProgressDrawTarget::stderr };
        let style = ProgressStyle::with_template("{msg} {bar:30} {pos}/{len}, {eta} left");
        let bar = ProgressBar::with_draw_target(None, target())
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { args, bar, stdout_is_taken: AtomicBool::new(false) }
    }

    /// Starts the threads, and makes Ctrl-C cancel the job.
    pub fn start(&self) -> Result<()> {
        let bar = self.bar.clone();
        let interrupt = move || {
            CANCELLED.store(true, Relaxed);
            std::thread::sleep(GRACE);
            bar.finish_and_clear();
            std::process::exit(super::INTERRUPTED.into());
        };
        // Without a handler Ctrl-C still ends the process, only less tidily.
        ctrlc::set_handler(interrupt).ok();
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(self.args.threads.map_or(0, usize::from));
        pool.build_global()
            .map_err(|error| Error::new(ErrorKind::Io, error).at("cannot start the threads"))
    }

    /// Call before long work: refuses an output that names an input or cannot be written.
    pub fn claim_output<'a>(
        &self,
        output: &Path,
        inputs: impl IntoIterator<Item = &'a Path>,
    ) -> Result<()> {
        let is_stdout = ["/dev/stdout", "/dev/fd/1"].map(Path::new).contains(&output);
        self.stdout_is_taken.fetch_or(is_stdout, Relaxed);
        check_output_path(output, inputs)
    }

    /// Whether results are printed as text.
    pub fn shows_text(&self) -> bool {
        !self.args.json && !self.args.quiet
    }

    /// Prints a job's result, as JSON or as text that ends with a newline.
    pub fn result(&self, result: &(impl Serialize + Display)) -> Result<()> {
        if self.args.json {
            let json = serde_json::to_string(result).map_err(io::Error::from)?;
            // JSON escapes only the first 32 of the characters that steer a terminal.
            let escaped = |c: char| match c.is_control() {
                true => format!("\\u{:04x}", u32::from(c)),
                false => c.into(),
            };
            self.print(json.chars().map(escaped).collect::<String>() + "\n")
        } else if self.args.quiet {
            Ok(())
        } else {
            self.print(result)
        }
    }

    /// Prints to standard output. A reader that has left, such as `head`, is no failure.
    pub fn print(&self, text: impl Display) -> Result<()> {
        self.bar.finish_and_clear();
        let mut out: Box<dyn Write> = match self.stdout_is_taken.load(Relaxed) {
            true => Box::new(io::stderr()),
            false => Box::new(io::stdout()),
        };
        match out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::from(error).at("standard output"))
            }
            _ => Ok(()),
        }
    }

    /// Prints remarks that `--quiet` hides.
    pub fn notices(&self, notices: &[String]) {
        if !self.args.quiet {
            notices.iter().for_each(|notice| self.remark("note", notice));
        }
    }

    /// Prints a remark that `--quiet` does not hide.
    pub fn warn(&self, warning: impl Display) {
        self.remark("warning", warning);
    }

    pub fn error(&self, error: impl Display) {
        self.bar.finish_and_clear();
        self.remark("error", error);
    }

    fn remark(&self, kind: &str, text: impl Display) {
        let line = format!("{kind}: {}\n", Printable(&text.to_string()));
        // If standard error is closed, there is nowhere left to say so.
        self.bar.suspend(|| io::stderr().write_all(line.as_bytes()).ok());
    }
}

impl Progress for Console {
    fn begin(&self, stage: &str, steps: usize) {
        self.bar.set_length(steps as u64);
        self.bar.set_message(stage.to_owned());
        self.bar.reset();
    }

    fn advance(&self) {
        self.bar.inc(1);
    }

    fn cancelled(&self) -> bool {
        CANCELLED.load(Relaxed)
    }
}
