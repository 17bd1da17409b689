//! `tflite_quantize._native`, the compiled half of the Python package.
//!
//! The other half, in `python/`, turns what users pass into the few forms that [`arguments`] takes.
//! Results cross as the JSON and the text that the command line prints.

mod arguments;
mod job;
mod keywords;

use pyo3::prelude::*;

use crate::{Error, ErrorKind};

pyo3::import_exception!(tflite_quantize._errors, BudgetError);
pyo3::import_exception!(tflite_quantize._errors, FileError);
pyo3::import_exception!(tflite_quantize._errors, InvalidError);
pyo3::import_exception!(tflite_quantize._errors, UnsupportedError);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error.kind() {
            ErrorKind::Invalid => InvalidError::new_err(message),
            ErrorKind::Unsupported => UnsupportedError::new_err(message),
            ErrorKind::Io => FileError::new_err(message),
            ErrorKind::BudgetMissed => BudgetError::new_err(message),
            ErrorKind::Cancelled => pyo3::exceptions::PyKeyboardInterrupt::new_err(message),
        }
    }
}

#[pymodule(name = "_native")]
mod native {
    use std::collections::HashMap;
    use std::ffi::OsString;
    use std::fmt::Display;
    use std::io::{self, Write};
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use pyo3::types::{PyByteArray, PyBytes};
    use serde::Serialize;

    use super::arguments::{Model, Request};
    use super::job::interruptible;
    use super::keywords::NoOptions;
    use crate::{Tensor, write_atomically};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// A result as JSON and as text.
    type Printed = (String, String);

    fn printed(result: &(impl Serialize + Display)) -> PyResult<Printed> {
        Ok((serde_json::to_string(result).map_err(io::Error::from)?, result.to_string()))
    }

    #[pyclass(frozen, module = "tflite_quantize._native")]
    struct Quantized {
        quantized: crate::Quantized,
        threads: usize,
    }

    #[pymethods]
    impl Quantized {
        fn summary(&self) -> PyResult<Printed> {
            printed(&self.quantized.summary)
        }

        fn contents<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
            PyBytes::new(py, self.quantized.to_file().bytes())
        }

        fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
            Ok(py.detach(|| self.quantized.save(path))?)
        }

        fn save_recipe(&self, path: PathBuf) -> PyResult<()> {
            self.quantized.check_output_path(&path)?;
            let json = self.quantized.recipe().to_json();
            Ok(write_atomically(path, |file| file.write_all(json.as_bytes()))?)
        }

        fn save_report(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
            interruptible(py, self.threads, |progress| {
                self.quantized.check_output_path(&path)?;
                let page = self.quantized.report(progress)?.to_html();
                write_atomically(path, |file| file.write_all(page.as_bytes()))
            })
        }
    }

    #[pyfunction]
    fn quantize(py: Python<'_>, model: Model, request: Request) -> PyResult<Quantized> {
        let threads = request.threads;
        let quantized = request.run(py, |data, options, progress| {
            crate::quantize(&model.open()?, data, options, progress)
        })?;
        Ok(Quantized { quantized, threads })
    }

    #[pyfunction]
    fn check(
        py: Python<'_>,
        reference: Model,
        candidate: Model,
        request: Request,
    ) -> PyResult<Printed> {
        printed(&request.run(py, |data, options, progress| {
            crate::check(&reference.open()?, &candidate.open()?, data, options, progress)
        })?)
    }

    /// The shape of each sample of an output, and the elements of them all.
    type Output<'py> = (Vec<Vec<usize>>, Bound<'py, PyByteArray>);

    #[pyfunction]
    fn run(
        py: Python<'_>,
        model: Model,
        request: Request,
    ) -> PyResult<(Printed, HashMap<String, Output<'_>>)> {
        let mut outputs = HashMap::<String, Vec<Tensor>>::new();
        let summary = request.run(py, |data, options, progress| {
            crate::run(&model.open()?, data, options, progress, |name, tensor| {
                outputs.entry(name.to_owned()).or_default().push(tensor);
                Ok(())
            })
        })?;
        let joined = |(name, tensors): (String, Vec<Tensor>)| {
            let shapes = tensors.iter().map(|tensor| tensor.shape().to_vec()).collect();
            let len = tensors.iter().map(|tensor| tensor.bytes().len()).sum();
            let elements = PyByteArray::new_with(py, len, |mut rest| {
                Ok(tensors.into_iter().try_for_each(|tensor| rest.write_all(tensor.bytes()))?)
            })?;
            Ok((name, (shapes, elements)))
        };
        Ok((printed(&summary)?, outputs.into_iter().map(joined).collect::<PyResult<_>>()?))
    }

    #[pyfunction]
    fn calibrate(
        py: Python<'_>,
        model: Model,
        request: Request,
        output: PathBuf,
    ) -> PyResult<Printed> {
        printed(&request.run(py, |data, NoOptions {}, progress| {
            let model = model.open()?;
            crate::check_output_path(&output, data.paths().chain(model.path()))?;
            let calibration = crate::calibrate(&model, data, progress)?;
            calibration.save(output).map(|()| calibration)
        })?)
    }

    #[pyfunction]
    fn inspect(py: Python<'_>, model: Model) -> PyResult<Printed> {
        printed(&interruptible(py, 0, |_| crate::inspect(&model.open()?))?)
    }

    /// The command line. It takes over the process: its signals, and perhaps its exit.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| crate::cli::main(arguments))
    }
}
