package rules_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/tensor"
)

const everyOperator = `format: 1
grid: [ep, tp]
file: e{ep}/t{tp:02}.pt
under: model
params: {unit: 2}
rules:
  - {match: a.chunks, chunks: [2, 1], split: {axis: 0}}
  - {match: b.uneven, split: {axis: -1, multiple: unit, offset: b.start}}
  - {match: c.padded, split: {axis: 0, pad: 2, size: 5}}
  - {match: d.both, split: [{axis: 0, over: ep}, {axis: 1}]}
  - {match: e.flat, split: {axis: 0, over: [tp, ep]}}
  - {match: f.cut, split: {axis: 0}, cut: {axis: 1, ratio: [1, 2]}, transpose: true, as: [f.left, f.right]}
  - {match: g.first, rank0: tp}
  - {match: "h.{expert}", as: "h.local{local}"}
  - {fuse: ["i.{expert}.gate", "i.{expert}.up"], split: {axis: 0}, as: i.stacked}
otherwise: replicate
`

var operatorShapes = map[string]tensor.Shape{
	"a.chunks": {12}, "b.uneven": {1, 6}, "c.padded": {5}, "d.both": {2, 4}, "e.flat": {8}, "f.cut": {4, 3}, "g.first": {2},
	"h.0": {1}, "h.1": {1}, "h.2": {1}, "h.3": {1},
	"i.0.gate": {2}, "i.0.up": {2}, "i.1.gate": {2}, "i.1.up": {2},
	"j/../../scalar": {},
}

func floats(shape tensor.Shape, values ...float32) tensor.Block {
	return kernels.FloatBlock(values, shape)
}

func TestEachRankHoldsWhatTheRulesSay(t *testing.T) {
	type shape = tensor.Shape
	whole, file := labelled(operatorShapes), ruleFile(t, everyOperator)
	out := route{to: file, grid: layouts.Grid{TP: 2, EP: 2}}.run(t, sourceFile(t, whole))
	wantSame(t, read(t, out, "e1/t01.pt", "model"), stateDict{
		"a.chunks":       floats(shape{6}, 4, 5, 6, 7, 10, 11),
		"b.uneven":       floats(shape{1, 2}, 1004, 1005),
		"b.start":        tensor.BlockOf([]byte{4, 0, 0, 0}, tensor.I32, shape{}),
		"c.padded":       floats(shape{4}, 2004, 0, 0, 0),
		"d.both":         floats(shape{1, 2}, 3006, 3007),
		"e.flat":         floats(shape{2}, 4006, 4007),
		"f.left":         floats(shape{1, 2}, 5006, 5009),
		"f.right":        floats(shape{2, 2}, 5007, 5010, 5008, 5011),
		"h.local0":       floats(shape{1}, 9000),
		"h.local1":       floats(shape{1}, 10000),
		"i.stacked":      floats(shape{1, 2}, 13001, 14001),
		"j/../../scalar": floats(shape{}, 15000),
	})
	other := read(t, out, "e1/t00.pt", "model")
	maps.DeleteFunc(other, func(name string, _ tensor.Block) bool { return name != "e.flat" && name != "g.first" })
	wantSame(t, other, stateDict{"e.flat": floats(shape{2}, 4002, 4003), "g.first": floats(shape{2}, 6000, 6001)})

	wantSame(t, readHF(t, route{from: file, to: "hf"}.run(t, foreign(t, out))), whole)
}

func TestPlaceSaysWhichRuleTookEachTensor(t *testing.T) {
	out := must.Get(must.Get(rules.Parse("r.yaml", []byte(everyOperator))).Place(zeroModel(operatorShapes), layouts.Target{}))
	for name, want := range map[string]string{"a.chunks": "r.yaml:7 a.chunks", "i.1.up": "r.yaml:15 i.{expert}.up", "j/../../scalar": "r.yaml:16 *"} {
		if out.Rules[name] != want {
			t.Errorf("%s: got %q, want %q", name, out.Rules[name], want)
		}
	}
}

func TestAmbiguousGridIsAskedFor(t *testing.T) {
	whole := labelled(map[string]tensor.Shape{"w": {4, 4}})
	file := ruleFile(t, "format: 1\ngrid: [tp, tp2]\nfile: r{rank}.pt\nrules: [{match: w, split: [{axis: 0}, {axis: 1, over: tp2}]}]")
	out := foreign(t, route{to: file, grid: layouts.Grid{TP: 2, TP2: 2}}.run(t, sourceFile(t, whole)))
	_, err := route{from: file, to: "hf"}.try(t, out)
	must.Fail(t, err, "give --set tp=N")
	wantSame(t, readHF(t, route{from: file, to: "hf", set: set{"tp2": "2"}}.run(t, out)), whole)
}

func TestReplicasMustAgree(t *testing.T) {
	whole := labelled(map[string]tensor.Shape{"w": {4}})
	file := ruleFile(t, "format: 1\nfile: r{rank}.safetensors\nrules: [{match: w, replicate: true}]")
	out := route{to: file, grid: layouts.Grid{TP: 2}}.run(t, sourceFile(t, whole))
	whole["w"].Data[0]++
	writeSafetensors(t, filepath.Join(out, "r1.safetensors"), whole)
	_, err := route{to: "hf"}.try(t, out)
	must.Fail(t, err, "r1.safetensors")
}

// Any mix of operators, on any grid and in any arrangement of files, merges back with no help from moeckpt.json.
func TestRandomRulesRoundTrip(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 40 {
		file := pick("t{tp}-e{ep}.pt", "e{ep}/t{tp}.safetensors", "t{tp}.pt", "e{ep}.safetensors", "all.safetensors")
		deals := []string{"", ", pad: 5, size: rows"}
		if strings.Contains(file, "{tp}") {
			deals = append(deals, ", multiple: 6")
		}
		as := "s." + pick("", "{local}.") + "%s"
		text := fmt.Sprintf("format: 1\ngrid: %s\nfile: %s\nparams: {rows: 12}\nrules:\n- fuse: ['e.{expert}.a', 'e.{expert}.b']\n  chunks: [1, 2]\n"+
			"  split: {axis: 0%s}\n  transpose: %s\n%s- {match: n, %s}\n",
			pick("[tp, ep]", "[ep, tp]"), file, pick(deals...), pick("true", "false"),
			pick("  as: '"+fmt.Sprintf(as, "w")+"'\n", fmt.Sprintf("  cut: {axis: 1}\n  as: ['"+as+"', '"+as+"']\n", "x", "y")),
			pick("replicate: true", "rank0: [tp, ep]", "split: {axis: 0, over: [ep, tp], offset: at}", "split: {axis: 0, over: ep}, rank0: tp"))
		shapes := map[string]tensor.Shape{"n": {24}}
		for expert := range 12 {
			shapes[fmt.Sprintf("e.%d.a", expert)], shapes[fmt.Sprintf("e.%d.b", expert)] = tensor.Shape{12, 4}, tensor.Shape{24, 4}
		}
		grid := layouts.Grid{TP: 1 + random.IntN(4), EP: 1 + random.IntN(2)}
		t.Run(grid.String(), func(t *testing.T) {
			t.Log(text)
			whole, file := labelled(shapes), ruleFile(t, text)
			out := foreign(t, route{to: file, grid: grid}.run(t, sourceFile(t, whole)))
			merge := route{from: file, to: "hf"}
			if strings.Contains(text, "all.safetensors") {
				merge.set = set{"tp": fmt.Sprint(grid.TP)} // One stacked axis stands for two of the grid.
			}
			wantSame(t, readHF(t, merge.run(t, out)), whole)
		})
	}
}
