//! Our constants, layouts and signatures against the vendors' headers, and the real HIP runtime.
//!
//! `VENDOR_HEADERS` is a list of folders with an `nccl.h`, and `CUDA_HEADERS` one with what those include.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use nccl_sys::{Config, Functions};

/// Compiles `source`, and fails with the compiler's words if an assertion in it does not hold.
fn compiles(source: &str, flags: &[String]) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("check.cc"), source).unwrap();
    let output = Command::new("c++")
        .args(["-std=c++20", "-fsyntax-only"])
        .args(flags)
        .arg(folder.path().join("check.cc"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{flags:?}\n{}", String::from_utf8_lossy(&output.stderr));
}

/// Asserts the constants, and that each function's result and parameters have the sizes and kinds of ours.
fn assertions(
    header: &str,
    constants: &[(&str, i32)],
    functions: &[(&str, bool, &str, &[&str])],
    has: impl Fn(&str) -> bool,
) -> String {
    let mut source = format!(
        "#include <{header}>\n#include <string_view>\n#include <type_traits>\n\
         template <class T> constexpr char kind = std::is_pointer_v<T> ? 'p' : sizeof(T) == 4 ? '4' : sizeof(T) == 8 ? '8' : sizeof(T) == 128 ? 'u' : sizeof(T) == 64 ? 'h' : '?';\n\
         template <class R, class... A> constexpr bool is(R (*)(A...), std::string_view ours) {{ const char theirs[] = {{kind<R>, kind<A>..., 0}}; return ours == theirs; }}\n"
    );
    let kind = |ty: &&str| match *ty {
        "c_int" | "c_uint" | "Status" => '4',
        "usize" | "u64" => '8',
        "UniqueId" => 'u',
        "IpcHandle" => 'h',
        _ => 'p',
    };
    constants.iter().for_each(|(name, value)| writeln!(source, "static_assert({name} == {value});").unwrap());
    for (name, _, result, parameters) in
        functions.iter().filter(|(name, required, ..)| *required || has(name))
    {
        writeln!(
            source,
            "static_assert(is(&{name}, \"{}\"));",
            [*result].iter().chain(*parameters).map(kind).collect::<String>()
        )
        .unwrap();
    }
    source
}

#[test]
fn the_nccl_bindings_match_the_oldest_and_the_newest_header() {
    let folders: Vec<_> =
        std::env::split_paths(&std::env::var_os("VENDOR_HEADERS").expect("see `run`")).collect();
    assert!(folders.len() >= 2);
    for folder in folders {
        let header = std::fs::read_to_string(folder.join("nccl.h")).unwrap();
        let mut source = assertions("nccl.h", nccl_sys::CONSTANTS, Functions::SIGNATURES, |name| {
            header.contains(&format!("{name}("))
        });
        macro_rules! offsets {
            ($($field:ident)*) => { [$((stringify!($field), offset_of!(Config, $field))),*] };
        }
        for (field, offset) in offsets!(size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare trafficClass)
        {
            if header.contains(&format!("{field};")) {
                writeln!(source, "static_assert(offsetof(ncclConfig_t, {field}) == {offset});").unwrap();
            }
        }
        let (magic, no_color) = (Config::new(true).magic, nccl_sys::NO_COLOR);
        writeln!(
            source,
            "constexpr ncclConfig_t config = NCCL_CONFIG_INITIALIZER; static_assert(config.magic == {magic});"
        )
        .unwrap();
        writeln!(
            source,
            "#ifdef NCCL_SPLIT_NOCOLOR\nstatic_assert(NCCL_SPLIT_NOCOLOR == {no_color});\n#endif"
        )
        .unwrap();
        let cuda = std::env::var_os("CUDA_HEADERS").unwrap();
        compiles(
            &source,
            &std::env::split_paths(&cuda)
                .chain([folder])
                .map(|folder| format!("-I{}", folder.display()))
                .collect::<Vec<_>>(),
        );
    }
}

#[test]
fn the_hip_bindings_match_its_header() {
    // The header also has templates of these names, so the functions cannot be named alone.
    let functions: Vec<_> =
        rccl_sys::Hip::SIGNATURES.iter().copied().filter(|function| !function.0.contains("Malloc")).collect();
    compiles(
        &assertions("hip/hip_runtime_api.h", rccl_sys::CONSTANTS, &functions, |_| true),
        &["-D__HIP_PLATFORM_AMD__".into()],
    );
}

#[test]
#[allow(unsafe_code)]
fn the_real_hip_runtime_has_all_our_functions_and_answers() {
    let (hip, mut version) = (rccl_sys::load_hip().unwrap(), 0);
    // SAFETY: neither function needs a device, and the second gives a C string.
    let (status, name) = unsafe {
        ((hip.RuntimeGetVersion)(&mut version), nccl_sys::text((hip.GetErrorString)(rccl_sys::NO_DEVICE)))
    };
    assert!(status == rccl_sys::NO_DEVICE || version >= 50_000_000, "status {status}, version {version}");
    assert!(name.to_lowercase().contains("device"), "{name}");
}
