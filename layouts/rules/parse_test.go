package rules_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	examplePath = "../../docs/examples/qwen3-moe.yaml"
	// header ends on line 4, so a test's first rule is on line 5.
	header = "format: 1\ngrid: [tp, ep]\nfile: t{tp}e{ep}.pt\nrules:\n"
)

var badFiles = map[string]struct{ text, want string }{
	"empty":            {"# nothing\n", "r.yaml: the rule file is empty"},
	"no version":       {"file: a.pt\n", "r.yaml:1: a rule file begins with `format: 1`"},
	"later version":    {"novel: 1\nformat: 2\n", "r.yaml:2: format 2 needs a later moeckpt"},
	"no rules":         {"format: 1\nfile: a.pt\n", `"rules" is missing`},
	"two documents":    {header + "- {match: a, replicate: true}\n---\na: b\n", "r.yaml:6: a second YAML document"},
	"unknown top key":  {header + "- {match: a, replicate: true}\nfiles: x\n", `r.yaml:6: unknown key "files"`},
	"unknown rule key": {header + "- match: a\n  splt: {axis: 0}\n", `r.yaml:6: unknown key "splt" in a rule; valid: match`},
	"unknown in split": {header + "- match: a\n  split:\n    axis: 0\n    mutiple: 8\n", `r.yaml:8: unknown key "mutiple"`},
	"repeated key":     {header + "- match: a\n  match: b\n", `r.yaml:6: the key "match" appears twice`},
	"unquoted star":    {header + "- match: *.weight\n", "r.yaml:5: put quotes"},
	"tab":              {header + "- match: a\n\treplicate: true\n", "r.yaml:6: YAML is indented with spaces"},
	"bad syntax":       {header + "- match: a\n  as: b: c\n", "r.yaml:6: mapping values are not allowed"},
	"no placement":     {header + "- match: a\n", "r.yaml:5: a rule says one of"},
	"two placements":   {header + "- {match: a, replicate: true, split: {axis: 0}}\n", "r.yaml:5: a rule says one of"},
	"axis used twice":  {header + "- {match: a, rank0: tp, split: {axis: 0}}\n", "grid axis tp twice"},
	"axis not in grid": {header + "- {match: a, split: {axis: 0, over: tp2}}\n", `unknown grid axis "tp2"; valid: tp ep`},
	"undeclared":       {header + "- {match: a, split: {axis: 0, multiple: m}}\n", "m is not declared"},
	"zero multiple":    {header + "- {match: a, split: {axis: 0, multiple: 0}}\n", `"0" is not a whole number`},
	"pad without size": {header + "- {match: a, split: {axis: 0, pad: 8}}\n", "pad and size go together"},
	"lossy rename":     {header + "- {match: '*.a', as: b, replicate: true}\n", "must have the wildcards"},
	"bad wildcard":     {header + "- {match: '{layer}.a', replicate: true}\n", `unknown wildcard "{layer}"`},
	"cut without as":   {header + "- {match: a, cut: {axis: 0}, replicate: true}\n", "go together"},
	"idle chunks":      {header + "- {match: a, chunks: 2, replicate: true}\n", "has no split"},
	"unknown module":   {header + "- {match: a, replicate: true}\nmodules: [{kind: conv}]\n", `r.yaml:6: unknown kind "conv"`},
	"parent directory": {"format: 1\nfile: ../r{rank}.pt\n", "r.yaml:2: \"../r{rank}.pt\" is not a plain path"},
	"absolute path":    {"format: 1\nfile: /r{rank}.pt\n", "is not a plain path"},
	"hidden climb":     {"format: 1\nfile: a/../../r{rank}.pt\n", "is not a plain path"},
	"our own files":    {"format: 1\nfile: moeckpt/r.safetensors\n", "reserved"},
	"joined numbers":   {"format: 1\ngrid: [tp, ep]\nfile: r{tp}{ep}.pt\n", "separator"},
	"too large":        {strings.Repeat("#", 1<<20), "the limit for a rule file"},
	"alias cycle":      {header + "- &a {match: *a}\n", "want a single value"},
	"nested aliases":   {nestedAliases(), "want a single value"},
	"repeated aliases": {header + "- &r {replicate: true, match: [" + strings.Repeat("a,", 64) + "]}\n" + strings.Repeat("- *r\n", 2000), "2048 patterns"},
}

// nestedAliases would expand to 9^30 patterns.
func nestedAliases() string {
	text := header + "- match:\n  - &a0 [x]\n"
	for i := 1; i <= 30; i++ {
		text += fmt.Sprintf("  - &a%d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 9))
	}
	return text
}

func TestParseRefuses(t *testing.T) {
	for name, c := range badFiles {
		t.Run(name, func(t *testing.T) {
			_, err := rules.Parse("r.yaml", []byte(c.text))
			must.Fail(t, err, c.want)
		})
	}
}

func TestLoad(t *testing.T) {
	if layout, err := rules.Load("Mamba-TP"); err != nil || layout.Name() != "mamba-tp" {
		t.Errorf("got %v, %v", layout, err)
	}
	_, err := rules.Load("mamba")
	must.Fail(t, err, "valid: mamba-tp popxl-2d")
}

func zeroModel(shapes map[string]tensor.Shape) *model.Model {
	m := &model.Model{Values: shard.Values{}}
	for name, shape := range shapes {
		m.Values[name], m.Carried = shard.Constant(tensor.NewBlock(tensor.F32, shape)), append(m.Carried, name)
	}
	return m
}

func TestParseAsEditorsSave(t *testing.T) {
	const plain = "format: 1\nfile: r{rank}.pt\nrules:\n- match: a # café\n  split: {axis: 0}\n  transpose: true\n"
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(plain)) {
		wide = binary.LittleEndian.AppendUint16(wide, unit)
	}
	for name, text := range map[string]string{
		"byte-order mark":  "\ufeff" + plain,
		"CRLF":             strings.ReplaceAll(plain, "\n", "\r\n"),
		"UTF-16":           string(wide),
		"no-break spaces":  strings.ReplaceAll(plain, " ", "\u00a0"),
		"Latin-1":          strings.ReplaceAll(plain, "é", "\xe9"),
		"document markers": "---\n" + plain + "...\n---\n",
		"quoted scalars":   strings.NewReplacer("1", `"1"`, "0", "'0'", "true", "Yes").Replace(plain),
		"JSON":             `{"format": 1, "file": "r{rank}.pt", "rules": [{"match": "a", "split": {"axis": 0}, "transpose": true}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			layout := must.Get(rules.Parse("r.yaml", []byte(text)))
			layout = must.Get(rules.Parse("r.yaml", layout.Text()))
			out := must.Get(layout.Place(zeroModel(map[string]tensor.Shape{"a": {4, 3}}), layouts.Target{Grid: layouts.Grid{TP: 2}}))
			if got := out.Files[1]; got.Path != "r1.pt" || !got.Tensors[0].Shape.Equal(tensor.Shape{3, 2}) {
				t.Errorf("got %s with %v", got.Path, got.Tensors[0].Info)
			}
		})
	}
}

func TestPlaceRefuses(t *testing.T) {
	shapes := map[string]tensor.Shape{"a": {6, 4}, "b": {3, 4}, "e.0": {2}, "e.1": {2}, "e.3": {2}}
	const rest = "otherwise: replicate\n"
	for name, c := range map[string]struct {
		rules  string
		target layouts.Target
		want   string
	}{
		"unmatched tensor": {rules: "- {match: a, replicate: true}\n", want: "r.yaml:4: no rule matches b"},
		"conflict":         {rules: "- {match: '*', replicate: true}\n- {match: b, rank0: tp}\n", want: "r.yaml:6: b is matched by this rule and by the one at line 5"},
		"idle rule":        {rules: "- {match: '*', replicate: true}\n- {match: c, rank0: tp}\n", want: `r.yaml:6: "c" matches no tensor`},
		"idle carry":       {rules: "- {match: c, carry: true}\n" + rest, want: `r.yaml:5: "c" matches no tensor`},
		"idle module":      {rules: "- {match: '*', replicate: true}\nmodules: {kind: embedding, words: w}\n", want: `r.yaml:6: "w.weight" matches no tensor`},
		"same name":        {rules: "- {match: a, as: b, replicate: true}\n" + rest, want: "it would be stored as b"},
		"missing expert":   {rules: "- {match: 'e.{expert}'}\n" + rest, want: "r.yaml:5: e.2 is missing"},
		"no such axis":     {rules: "- {match: a, split: {axis: 2}}\n" + rest, want: "r.yaml:5: a: a tensor of 2 dimensions has no axis 2"},
		"wrong ratio":      {rules: "- {fuse: [a, b], as: c, replicate: true}\n" + rest, want: "not in the ratio [1 1]"},
		"wrong size":       {rules: "- {match: a, split: {axis: 0, pad: 4, size: 5}}\n" + rest, want: "size is 5"},
		"indivisible":      {"- {match: a, split: {axis: 0}}\n" + rest, layouts.Target{Grid: layouts.Grid{TP: 4}}, "valid: 1 2 3 6"},
		"foreign flag":     {"- {match: '*', replicate: true}\n", layouts.Target{Grid: layouts.Grid{PP: 2}}, "--pp does not apply"},
		"huge grid":        {"- {match: '*', replicate: true}\n", layouts.Target{Grid: layouts.Grid{TP: 4096, EP: 4096}}, "the limit is 4096"},
		"unknown --set":    {"- {match: '*', replicate: true}\n", layouts.Target{Dialect: layouts.Dialect{Set: map[string]string{"m": "1"}}}, "--set m"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := must.Get(rules.Parse("r.yaml", []byte(header+c.rules))).Place(zeroModel(shapes), c.target)
			must.Fail(t, err, c.want)
		})
	}
}

// FuzzRules requires that no rule file panics, or names a file outside the destination.
func FuzzRules(f *testing.F) {
	for _, name := range rules.Builtins() {
		f.Add(must.Get(rules.Load(name)).Text())
	}
	f.Add(must.Get(os.ReadFile(examplePath)))
	f.Add([]byte(everyOperator))
	for _, c := range badFiles {
		f.Add([]byte(c.text[:min(len(c.text), 4096)]))
	}
	m := zeroModel(operatorShapes)
	var dirs []layouts.Dir
	for _, name := range []string{"tp/ws2-embeddings", "tp2d/bloom-3x2"} {
		dir := layouts.OpenDir(fixtures.Path(f, name))
		defer dir.Close()
		dirs = append(dirs, dir)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		layout, err := rules.Parse("r.yaml", text)
		if err != nil {
			return
		}
		for _, dir := range dirs {
			if c, err := layout.Open(t.Context(), dir, layouts.Hints{Set: set{"vocab_size": "203"}}); err == nil && len(c.Model.Values) == 0 {
				t.Error("a checkpoint opened with no tensors")
			}
		}
		out, err := layout.Place(m, layouts.Target{Grid: layouts.Grid{TP: 2}})
		for i := 0; err == nil && i < len(out.Files); i++ {
			if !filepath.IsLocal(out.Files[i].Path) {
				t.Errorf("%q leads outside", out.Files[i].Path)
			}
		}
	})
}
