//! The main job.

use std::io::Write;
use std::path::{Path, PathBuf};

use tflite_quantize::{ModelFile, Options, Result, quantize, write_atomically};

use super::{Console, DataArgs, Status};

#[derive(clap::Args)]
pub struct Args {
    /// The float .tflite file, or a .litertlm bundle
    model: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Sample inputs, a file or a folder; may be repeated. Without them, activations stay float
    #[arg(long, value_name = "[INPUT=]PATH")]
    calibration: Vec<PathBuf>,
    /// Write a web page on the result
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write the forms that were chosen, for --recipe
    #[arg(long, value_name = "FILE.json")]
    save_recipe: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    // Last, as the help heading that it opens runs on.
    #[command(flatten)]
    reading: DataArgs,
}

pub fn run(args: Args, console: &Console) -> Result<Status> {
    let model = ModelFile::open(&args.model)?;
    let data = args.reading.data(&args.calibration);
    let samples = data.files()?;
    let mut taken = Vec::from_iter(samples.iter().map(PathBuf::as_path).chain(model.path()));
    taken.extend(args.options.statistics.iter().map(PathBuf::as_path));
    taken.extend(args.options.recipe.iter().map(Path::new));
    for path in [&args.output].into_iter().chain(&args.report).chain(&args.save_recipe) {
        console.claim_output(path, taken.iter().copied())?;
        taken.push(path);
    }
    let quantized = quantize(&model, &data, &args.options, console)?;
    // The report can fail, and must do so before anything is written.
    let report = args.report.as_ref().map(|_| quantized.report(console)).transpose()?;
    quantized.save(&args.output)?;
    if let Some(path) = &args.save_recipe {
        write_atomically(path, |file| file.write_all(quantized.recipe().to_json().as_bytes()))?;
    }
    if let Some((path, report)) = args.report.as_ref().zip(report) {
        let page = report.to_html();
        write_atomically(path, |file| file.write_all(page.as_bytes()))?;
    }
    console.notices(&quantized.summary.notices);
    console.result(&quantized.summary)?;
    quantized.summary.warnings.iter().for_each(|warning| console.warn(warning));
    Ok(Status::Done)
}
