//! softhca as a C library: its header, its exported symbols and its manual agree with each other.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::{Cmd, Sandbox, product_dir, source_dir};

const HEADER: &str = "include/infiniband/softhcadv.h";

fn read(name: impl AsRef<Path>) -> String {
    fs::read_to_string(source_dir().join(name)).unwrap()
}

fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

/// The calls that C text declares or mentions.
fn calls_in(text: &str) -> BTreeSet<&str> {
    let before_parentheses = text.split('(').filter_map(|piece| identifiers(piece).last());
    before_parentheses.filter(|name| name.starts_with("softhcadv_")).collect()
}

/// providers.map as `nm` would show it: `name@@NODE`.
fn mapped_symbols() -> BTreeSet<String> {
    let mut symbols = BTreeSet::new();
    let map = read("providers.map");
    let mut node = "";
    for word in map.split_whitespace() {
        if word.starts_with("SOFTHCA_") {
            node = word;
        } else if let Some(name) = word.strip_suffix(';').filter(|name| name.starts_with("softhca"))
        {
            symbols.insert(format!("{name}@@{node}"));
        }
    }
    symbols
}

fn compiler<'a>(sandbox: &'a Sandbox, name: &str, language: &str, standard: &str) -> Cmd<'a> {
    let command = sandbox.command(name).keep_user();
    command
        .args(["-Wall", "-Wextra", "-pedantic", "-Werror", "-I"])
        .arg(source_dir().join("include"))
        .args([&format!("-std={standard}"), "-x", language])
}

fn inspect(tool: &[&str], file: &str) -> String {
    let sandbox = Sandbox::new();
    let command = sandbox.command(tool[0]).args(&tool[1..]);
    command.arg(sandbox.bin_dir().join(file)).succeeds().stdout
}

fn manual_pages() -> Vec<PathBuf> {
    let entries = fs::read_dir(source_dir().join("man")).unwrap();
    let pages = entries.map(|entry| entry.unwrap().path());
    pages.filter(|page| !read(page).starts_with(".so ")).collect()
}

/// A page as plain text. Formatting it must give no warning.
fn render(sandbox: &Sandbox, page: &Path) -> String {
    let groff = sandbox.command("groff").keep_user();
    let output = groff.args(["-man", "-ww", "-Tascii", "-P-cbou"]).arg(page).succeeds();
    assert!(output.stderr.is_empty(), "{output}");
    output.stdout
}

#[test]
fn the_header_compiles_alone() {
    let sandbox = Sandbox::new();
    for (name, language, standard) in
        [("cc", "c", "c99"), ("cc", "c", "c17"), ("c++", "c++", "c++11"), ("c++", "c++", "c++20")]
    {
        // Twice, to try its guard.
        let header = source_dir().join(HEADER);
        compiler(&sandbox, name, language, standard)
            .args(["-fsyntax-only", "-include"])
            .arg(&header)
            .arg("-include")
            .arg(&header)
            .arg("/dev/null")
            .succeeds();
    }
}

#[test]
fn layouts_and_values_hold_in_c_and_cxx() {
    let sandbox = Sandbox::new();
    for (name, language, standard) in [("cc", "c", "c11"), ("c++", "c++", "c++11")] {
        let program = sandbox.bin_dir().join(language).with_extension("out");
        compiler(&sandbox, name, language, standard)
            .arg(source_dir().join("tests/c/header.c"))
            .arg("-L")
            .arg(product_dir())
            .args(["-Wl,-rpath,$ORIGIN", "-lsofthca", "-o"])
            .arg(&program)
            .succeeds();
        sandbox.command(program).succeeds();
    }
}

#[test]
fn the_library_exports_exactly_what_the_map_lists() {
    let listing =
        inspect(&["nm", "-D", "--defined-only", "--with-symbol-versions"], "libsofthca.so");
    // Type A is a version node's own name.
    let symbols = listing.lines().filter(|line| !line.contains(" A "));
    let exported = symbols.map(|line| line.rsplit(' ').next().unwrap().to_owned());
    assert_eq!(exported.collect::<BTreeSet<_>>(), mapped_symbols());
    assert!(mapped_symbols().contains("softhcadv_is_supported@@SOFTHCA_1.0"));
}

#[test]
fn the_header_declares_exactly_what_the_map_lists() {
    let (header, symbols) = (read(HEADER), mapped_symbols());
    let names = symbols.iter().map(|symbol| symbol.split('@').next().unwrap());
    assert_eq!(calls_in(&header), names.collect());
}

#[test]
fn the_library_is_linked_to_suit_every_libibverbs() {
    let dynamic = inspect(&["readelf", "--dynamic", "--version-info"], "libsofthca.so");
    assert!(dynamic.contains("Library soname: [libsofthca.so.1]"), "{dynamic}");
    assert!(!dynamic.contains("Shared library: [libibverbs"), "{dynamic}");
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
    assert!(!dynamic.contains("IBVERBS_PRIVATE"), "{dynamic}");
    assert!(!dynamic.contains("PATH)"), "{dynamic}");
}

#[test]
fn the_command_and_the_preload_need_no_rdma_library() {
    for file in ["softhca", "libsofthca_preload.so"] {
        let dynamic = inspect(&["readelf", "--dynamic"], file);
        assert!(dynamic.contains("Shared library: [libc.so"), "{dynamic}");
        assert!(!dynamic.contains("Shared library: [libibverbs"), "{dynamic}");
        assert!(!dynamic.contains("Shared library: [libsofthca"), "{dynamic}");
    }
}

#[test]
fn each_call_has_a_page_with_its_true_prototype() {
    let sandbox = Sandbox::new();
    let source = sandbox.dir().join("synopsis.c");
    for call in calls_in(&read(HEADER)) {
        let mut page = format!("man/{call}.3");
        if let Some(shared) = read(&page).trim().strip_prefix(".so man3/") {
            page = format!("man/{shared}");
        }
        let text = render(&sandbox, &source_dir().join(&page));
        let synopsis = text.split("SYNOPSIS").nth(1).unwrap().split("DESCRIPTION").next().unwrap();
        assert!(calls_in(synopsis).contains(call), "{page} does not declare {call}");

        // It includes the header, so a wrong prototype conflicts with the right one.
        fs::write(&source, synopsis).unwrap();
        compiler(&sandbox, "cc", "c", "c99").arg("-fsyntax-only").arg(&source).succeeds();
    }
}

#[test]
fn the_manual_names_only_what_the_header_has() {
    let (sandbox, header) = (Sandbox::new(), read(HEADER));
    for page in manual_pages() {
        let text = render(&sandbox, &page);
        // The first and last lines have the page's own name in capitals.
        let lines: Vec<_> = text.trim().lines().collect();
        for name in lines[1..lines.len() - 1].iter().flat_map(|line| identifiers(line)) {
            let ours = name.to_lowercase().starts_with("softhcadv_");
            assert!(!ours || header.contains(name), "{} names {name}", page.display());
        }
    }
}

#[test]
fn the_commands_page_has_every_command_and_flag() {
    let sandbox = Sandbox::new();
    let page = render(&sandbox, &source_dir().join("man/softhca.1"));
    let help =
        |words: &[&str]| sandbox.command("softhca").args(words).arg("--help").succeeds().stdout;

    let overview = help(&[]);
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"run"), "{overview}");
    for command in commands.into_iter().filter(|command| *command != "help") {
        assert!(page.contains(&format!("softhca {command}")), "no {command} in softhca(1)");
        for flag in
            help(&[command]).split([' ', '\n', '[', '`']).filter(|word| word.starts_with("--"))
        {
            assert!(page.contains(flag), "no {flag} in softhca(1)");
        }
    }
}
