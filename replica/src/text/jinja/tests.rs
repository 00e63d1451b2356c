//! Each expected text is what `transformers` 5.19 rendered.

use minijinja::value::Serde;
use serde_json::json;

use super::*;

#[track_caller]
fn check(expression: &str, expected: &str) {
    let d = json!({"z": "<é🦀>", "a": [1, 1e-5, 1e16, 0.5, 2.0, true, null, [], {}]});
    let template = Jinja::compile(&format!("{{{{ {expression} }}}}")).unwrap();
    assert_eq!(template.render(context! { d => Value::from(Serde(d)) }).unwrap(), expected);
}

#[test]
fn tojson_takes_the_arguments_of_json_dumps() {
    check("d | tojson", r#"{"z": "<é🦀>", "a": [1, 1e-05, 1e+16, 0.5, 2.0, true, null, [], {}]}"#);
    check(
        "d | tojson(sort_keys=true, separators=(',', ':'))",
        r#"{"a":[1,1e-05,1e+16,0.5,2.0,true,null,[],{}],"z":"<é🦀>"}"#,
    );
    check("d.z | tojson(ensure_ascii=true)", r#""<\u00e9\ud83e\udd80>""#);
    check("d.z | tojson(true)", r#""<\u00e9\ud83e\udd80>""#);
    check("{'k': [1, []]} | tojson(indent=1)", "{\n \"k\": [\n  1,\n  []\n ]\n}");
    check("[1, 2] | tojson(indent='..', separators=[';', '='])", "[\n..1;\n..2\n]");
    check("[1] | tojson(indent=0)", "[\n1\n]");
    check("{1: (2, 3), none: 0.0001} | tojson(indent=none)", r#"{"1": [2, 3], "null": 0.0001}"#);
}

#[test]
fn values_are_written_as_python_writes_them() {
    check("d", "{'z': '<é🦀>', 'a': [1, 1e-05, 1e+16, 0.5, 2.0, True, None, [], {}]}");
    check("d.a[1]", "1e-05");
    check("d.a[1:3] | string", "[1e-05, 1e+16]");
    check("'x' ~ d.a[1] ~ none ~ missing", "x1e-05None");
    check("d.a[:3] | join('/')", "1/1e-05/1e+16");
    check("[d, d] | join(attribute='a.0')", "11");
    check("{'k': 1} | dictsort", "[('k', 1)]");
    check(r#"[(1,), "it's"]"#, r#"[(1,), "it's"]"#);
}

#[test]
fn percent_formats_a_string_and_divides_a_number() {
    check("'%s!' % d.z", "<é🦀>!");
    check("'%s: %03d' % (d.z, 7)", "<é🦀>: 007");
    check("'%(z)s' % d", "<é🦀>");
    check("'%.2f%%' % d.a[3]", "0.50%");
    check("'%s' % [1]", "[1]");
    check("[-7 % d.a | length, 7 % -(d.a | length), 7.5 % d.a[4]]", "[2, -2, 1.5]");
}

#[test]
fn strings_and_lists_have_pythons_methods() {
    check("'a.b.c'.rsplit('.', 1)", "['a.b', 'c']");
    check("' a b  c '.rsplit(maxsplit=1)", "[' a b', 'c']");
    check("' a b  c '.split(none, 1)", "['a', 'b  c ']");
    check(r"' a\x1fb '.split()", "['a', 'b']");
    check("'a,b,'.split(sep=',')", "['a', 'b', '']");
    check("'abab'.removeprefix('ab') ~ 'abc'.removesuffix('c') ~ 'x'.removeprefix('y')", "ababx");
    check("'a=b=c'.partition('=') + 'a=b=c'.rpartition('=')", "('a', '=', 'b=c', 'a=b', '=', 'c')");
    check("'a'.partition('=') + 'a'.rpartition('=')", "('a', '', '', '', '', 'a')");
    check(
        "['éaéa'.index('a'), 'éaéa'.rindex('é'), 'éaéa'.find('a', 2), 'éaéa'.rfind('a', 0, -1)]",
        "[1, 2, 3, 1]",
    );
    check(
        "['aaa'.count('a', 1), 'a'.find('b'), d.a.index(0.5), d.a[1:].count(none)]",
        "[2, -1, 3, 1]",
    );
    check(
        "'a'.ljust(2) ~ 'b'.rjust(3, '.') ~ 'cd'.center(5, '*') ~ '-7'.zfill(4)",
        "a ..b**cd*-007",
    );
    check("'get_weather v2x'.title()", "Get_Weather V2X");
    check(
        r"'\x1c a '.strip() ~ 'xbx'.lstrip('x') ~ 'xcx'.rstrip('x') ~ (' d\x1d' | trim)",
        "abxxcd",
    );
    check("d.copy().z", "<é🦀>");
}

#[test]
fn filters_and_tests_answer_as_jinjas_do() {
    check("'one two three four' | truncate(9)", "one...");
    check("'one two three four' | truncate(9, true, '>')", "one two >");
    check("'one two three' | truncate(length=9)", "one two three");
    check("'one two three' | truncate(9, leeway=0)", "one...");
    check("'a_b, c' | wordcount ~ 'x' | center(4)", "2 x  ");
    check(
        "[d is sequence, d.z is sequence, d.a[1:] is sequence, missing is sequence]",
        "[True, True, True, True]",
    );
    check(
        "[none is sequence, 1 is sequence, none is iterable, true is number]",
        "[False, False, False, True]",
    );
}
