//! Compiles the shim against the system's Gloo, or the one under `GLOO_DIR`.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-env-changed=GLOO_DIR");
    println!("cargo::rerun-if-changed=src");
    let chosen = std::env::var_os("GLOO_DIR").map(PathBuf::from);
    let prefixes: Vec<PathBuf> =
        chosen.map_or_else(|| vec!["/usr".into(), "/usr/local".into()], |chosen| vec![chosen]);
    let Some(prefix) = prefixes.iter().find(|prefix| prefix.join("include/gloo/config.h").exists()) else {
        println!(
            "cargo::error=Gloo was not found under {prefixes:?}. Install it (on Debian or Ubuntu: apt-get install \
             libgloo-dev g++), or set GLOO_DIR to a folder that has include/gloo and lib/libgloo."
        );
        return;
    };
    let mut build = cxx_build::bridge("src/lib.rs");
    if prefix.as_os_str() != "/usr" {
        build.flag(format!("-isystem{}", prefix.join("include").display()));
    }
    build.file("src/shim.cc").include("src").std("c++20").compile("gloo-shim");
    println!("cargo::rustc-link-search=native={}", prefix.join("lib").display());
    println!("cargo::rustc-link-lib=gloo");
}
