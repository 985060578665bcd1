package nanotron

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// The wanted values are PyYAML 6's, but for its refusal of an empty second document and of Python's tags.
func TestYAMLIsReadAsPyYAMLReadsIt(t *testing.T) {
	for text, want := range map[string]any{
		"a: 1\na: 2":                                 2,
		"a: {b: 1}\na: {c: 2}":                       document{"c": 2},
		`{"a": 1, "a": 2}`:                           2,
		"x: &x {b: 1, c: 1}\na: {c: 2, <<: *x}":      document{"b": 1, "c": 2},
		"a: {<<: {b: 1, c: 1}, <<: {b: 2}}":          document{"b": 2, "c": 1},
		"a: {<<: [{b: 1}, {b: 2, c: 2}]}":            document{"b": 1, "c": 2},
		"a: {1: x, b: y}":                            document{"1": "x", "b": "y"},
		"x: &x on\na: [*x, No, 'no', !!bool yes, y]": []any{true, false, "no", true, "y"},
		"a: [0x20, 040, 1_000, 10_000., 1.0e-06]":    []any{32, 32, 1000, 1e4, 1e-6},
		"%YAML 1.2\n---\na: 1\n...\n":                1,
		"a: 1\n---\n":                                1,
		`a: "b\/c\\/"`:                               `b/c\/`,
		`a: b\/c`:                                    `b\/c`,
		"\ufeff{\"a\": \"\\ud83d\\ude00\"}":          "\U0001f600",
		"\xff\xfea\x00:\x00 \x001\x00\r\x00\n\x00":   1,
		"a: !!python/tuple [1]":                      []any{1},
	} {
		doc, err := parseDocument([]byte(text))
		if diff := cmp.Diff(want, doc["a"]); err != nil || diff != "" {
			t.Errorf("%q: error %v, diff %s", text, err, diff)
		}
	}
	for text, want := range map[string]string{"a: 1\n---\na: 2": "line 2: a second YAML document", "a: &a [*a]": "32 levels", "<<: 1": "takes a mapping"} {
		if _, err := parseDocument([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestARunWithThousandsOfDataSets(t *testing.T) {
	var text strings.Builder
	for i := range 3000 {
		fmt.Fprintf(&text, "folder%d: %d\n", i, i)
	}
	if doc, err := parseDocument([]byte(text.String())); err != nil || doc["folder2999"] != 2999 {
		t.Errorf("error %v", err)
	}
}

// To PyYAML, a run called 3e-4 has a name, and 12:00:00 is a number of seconds.
func TestAmbiguousScalarsAreWrittenAsFound(t *testing.T) {
	for _, value := range []string{"3e-4", "1234e56", "08", "12:00:00", `"12:00:00"`, "2024-01-01", "yEs", "1f1b", "99999999999999999999999"} {
		text := "a: " + value + "\n"
		doc, err := parseDocument([]byte(text))
		if again, _ := formatYAML(doc); err != nil || string(again) != text {
			t.Errorf("%q came back as %q (%v)", text, again, err)
		}
	}
}

func TestAConfigThatReadsBackDifferentlyIsRefused(t *testing.T) {
	c, err := parseModelConfig(document{"is_qwen2_config": true, "rope_theta": 500.0})
	if err != nil {
		t.Fatal(err)
	}
	if err := readBack(c, []byte("is_qwen2_config: true")); err == nil || !strings.Contains(err.Error(), "rope_theta") {
		t.Errorf("got %v", err)
	}
}
