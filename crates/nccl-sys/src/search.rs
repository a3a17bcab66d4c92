//! Where to look for a vendor's library.

use std::env::var_os;
use std::path::{Path, PathBuf};

use libloading::Library;

/// The places that a library may be in.
pub struct Search {
    /// Its name in messages.
    pub name: &'static str,
    /// The environment variable with the one file or folder to use.
    pub variable: &'static str,
    /// Its file names, the best first.
    pub files: &'static [&'static str],
    /// The variables that name folders with a `lib` or a `lib64`, and the usual such folder.
    pub roots: (&'static [&'static str], &'static str),
    /// Its folders among Python's packages, as glob patterns.
    pub in_wheels: &'static [&'static str],
}

/// The folders of packages of the active Python environment, the user's, and those on `PATH`.
fn python_packages() -> impl Iterator<Item = PathBuf> {
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os).map(PathBuf::from);
    let on_path: Vec<_> = std::env::split_paths(&var_os("PATH").unwrap_or_default())
        .filter_map(|bin| Some(bin.parent()?.to_owned()))
        .collect();
    let prefixes = active.chain(std::env::home_dir().map(|home| home.join(".local"))).chain(on_path);
    prefixes
        .filter(|prefix| prefix.is_absolute())
        .flat_map(|prefix| under(&prefix, "lib/python3*/*-packages"))
}

/// The paths under `folder` that match `pattern`.
fn under(folder: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy())))
        .into_iter()
        .flatten()
        .flatten()
}

impl Search {
    fn candidates(&self) -> Vec<PathBuf> {
        let inside = |folder: &Path| self.files.iter().map(|file| folder.join(file)).collect::<Vec<_>>();
        if let Some(chosen) = var_os(self.variable).filter(|chosen| !chosen.is_empty()).map(PathBuf::from) {
            return if chosen.is_dir() { inside(&chosen) } else { vec![chosen] };
        }
        let roots = self.roots.0.iter().filter_map(var_os).map(PathBuf::from).chain([self.roots.1.into()]);
        let folders = roots.flat_map(|root| ["lib", "lib64"].map(|lib| root.join(lib))).chain(
            python_packages().flat_map(|packages| {
                self.in_wheels.iter().flat_map(move |pattern| under(&packages, pattern))
            }),
        );
        self.files
            .iter()
            .map(PathBuf::from)
            .chain(folders.flat_map(|folder| inside(&folder)).filter(|file| file.exists()))
            .collect()
    }

    /// What `accept` makes of the first library that loads and that it accepts.
    ///
    /// # Errors
    /// With all that was tried, and why each would not do.
    pub fn first<T>(
        &self,
        accept: impl Fn(&'static Library, &str) -> Result<T, String>,
    ) -> Result<T, String> {
        let mut tried = String::new();
        for candidate in self.candidates() {
            // SAFETY: a file of this name is the vendor's library, whose start-up code is sound.
            let loaded = unsafe { Library::new(&candidate) }.map_err(|error| error.to_string());
            match loaded
                .and_then(|library| accept(Box::leak(Box::new(library)), &candidate.to_string_lossy()))
            {
                Ok(found) => return Ok(found),
                Err(why) => tried += &format!("\n  {why}"),
            }
        }
        let Search { name, variable, roots: (variables, usual), in_wheels, .. } = self;
        if var_os(variable).is_none_or(|chosen| chosen.is_empty()) {
            tried += &format!(
                "\n  nothing else is under {usual}, ${} or Python's {}",
                variables.join(", $"),
                in_wheels.join(" or ")
            );
        }
        Err(format!("{name} cannot be loaded ({variable} names its file or folder):{tried}"))
    }
}
