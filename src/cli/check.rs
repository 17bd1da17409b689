//! `quantize check`

use std::io::Write;
use std::path::PathBuf;

use tflite_quantize::{CheckOptions, Data, ModelFile, Report, Result, check, write_atomically};

use super::{Console, DataArgs, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The reference: the float model, or an earlier quantized one
    float: PathBuf,
    /// The model to judge, from this tool or any other
    quantized: PathBuf,
    /// Sample inputs: a file or a folder; may be repeated
    #[arg(long, value_name = "[INPUT=]PATH")]
    data: Vec<PathBuf>,
    /// A smoke test on N random inputs, in place of data
    #[arg(long, value_name = "N", conflicts_with_all = ["data", "labels", "samples"])]
    random: Option<usize>,
    /// Write the gates as a JUnit XML report
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write a web page of the results, with the error of each layer
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// The model to use in a .litertlm bundle, by type or position [default: the largest]
    #[arg(long, value_name = "NAME")]
    section: Option<String>,
    #[command(flatten)]
    options: CheckOptions,
    #[command(flatten)]
    reading: DataArgs,
}

pub fn run(args: Args, console: &Console) -> Result<Status> {
    let reference = ModelFile::open(&args.float)?.section(args.section);
    let candidate = ModelFile::open(&args.quantized)?;
    let data = args.random.map_or_else(|| args.reading.data(&args.data), |n| Data::random(n, 0));
    let samples = data.files()?;
    let mut taken: Vec<_> =
        samples.iter().map(PathBuf::as_path).chain([&*args.float, &args.quantized]).collect();
    for path in args.junit.iter().chain(&args.report) {
        console.claim_output(path, taken.iter().copied())?;
        taken.push(path);
    }
    let layers = args.options.layers || args.report.is_some();
    let options = CheckOptions { layers, ..args.options.clone() };
    let mut found = check(&reference, &candidate, &data, &options, console)?;
    if let Some(path) = &args.report {
        let mut report = Report::new(&reference, &candidate)?;
        report.check = Some(found.clone());
        write_atomically(path, |file| file.write_all(report.to_html().as_bytes()))?;
    }
    if !args.options.layers {
        found.layers.clear();
    }
    if let Some(path) = &args.junit {
        write_atomically(path, |file| file.write_all(found.to_junit().as_bytes()))?;
    }
    console.notices(&found.notices);
    console.result(&found)?;
    if !console.shows_text() {
        found.missed().for_each(|gate| console.warn(format_args!("missed {gate}")));
    }
    Ok(if found.passed { Status::Done } else { Status::Missed })
}
