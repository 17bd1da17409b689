//! Keyword arguments, which are the fields of the structs that the command line fills.

use clap::{ArgAction, Args, Command};
use pyo3::PyResult;
use pyo3::exceptions::PyTypeError;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, from_value, json};

use crate::ImageOptions;
use crate::support::error::{Result, invalid};

/// Options that both clap and serde can fill.
pub trait Keywords: Args + DeserializeOwned {}

impl<T: Args + DeserializeOwned> Keywords for T {}

/// For a job that takes only data.
#[derive(Args, Deserialize)]
pub struct NoOptions {}

/// Shares a JSON object out between a job's options and those for images.
pub fn parse<T: Keywords>(json: &str) -> PyResult<(T, ImageOptions)> {
    let mut given = serde_json::from_str(json).map_err(|error| invalid!("{error}"))?;
    let options = (take(&mut given)?, take(&mut given)?);
    match given.keys().next() {
        Some(name) => Err(PyTypeError::new_err(format!("unexpected keyword argument {name:?}"))),
        None => Ok(options),
    }
}

fn take<T: Keywords>(given: &mut Map<String, Value>) -> Result<T> {
    let mut own = Map::new();
    for option in T::augment_args(Command::default()).get_arguments() {
        let Some((name, mut value)) = given.remove_entry(option.get_id().as_str()) else {
            continue;
        };
        if matches!(option.get_action(), ArgAction::Append) && !value.is_array() {
            value = json!([value]);
        }
        // Alone first, as serde does not say which field it refused.
        from_value::<T>(json!({ &name: value })).map_err(|error| invalid!("{name}: {error}"))?;
        own.insert(name, value);
    }
    from_value(own.into()).map_err(|error| invalid!("{error}"))
}
