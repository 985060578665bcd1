package nanotron

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/tensor"
)

const (
	columnsRecord = "None,None,None|None,None,None#None,None,None|16,32,None"
	biasRecord    = "0,16,None#16,32,None;16,24,None#40,48,None;24,32,None#56,64,None"
)

func TestParsePairs(t *testing.T) {
	got, err := parsePairs(biasRecord, tensor.Shape{32}, tensor.Shape{64})
	run := func(start, size int) tensor.Box { return tensor.Box{Start: []int{start}, Size: tensor.Shape{size}} }
	want := []pair{{run(0, 16), run(16, 16)}, {run(16, 8), run(40, 8)}, {run(24, 8), run(56, 8)}}
	if diff := cmp.Diff(want, got, cmp.AllowUnexported(pair{})); err != nil || diff != "" {
		t.Errorf("error %v, diff %s", err, diff)
	}
	for _, bad := range []string{
		"", "0,16,None", "0,16#0,16", "0,16,2#0,16,2", "0,16,None#0,8,None", "0,16,None#56,72,None", "-16,None,None#0,16,None",
		"16,0,None#16,0,None", columnsRecord, biasRecord + ";", "0,99999999999999999999,None#0,1,None", strings.Repeat(biasRecord+";", 100) + biasRecord,
	} {
		if pairs, err := parsePairs(bad, tensor.Shape{32}, tensor.Shape{64}); err == nil {
			t.Errorf("%q gave %v", bad, pairs)
		}
	}
}

func TestParseShape(t *testing.T) {
	for text, want := range map[string]tensor.Shape{
		"(64, 32)": {64, 32}, "(64,)": {64}, "(np.int64(64), 32)": {64, 32}, "(np.int64(64),)": {64},
		"64, 32": nil, "()": nil, "(-1, 2)": nil, "(1,,2)": nil, "(4294967296, 4294967296)": nil,
	} {
		got, err := parseShape(text)
		if (err == nil) != (want != nil) || err == nil && !got.Equal(want) {
			t.Errorf("%s: got %v, %v; want %v", text, got, err, want)
		}
	}
}

func FuzzSlices(f *testing.F) {
	f.Add("(32, 16)", "(32, 32)", columnsRecord)
	f.Add("(32,)", "(np.int64(64),)", biasRecord)
	f.Add("(0,)", "(281474976710656,)", "None,None,None#9223372036854775807,0,1")
	f.Fuzz(func(t *testing.T, localText, wholeText, record string) {
		local, localErr := parseShape(localText)
		whole, wholeErr := parseShape(wholeText)
		if localErr != nil || wholeErr != nil {
			return
		}
		if again, err := parseShape(formatShape(whole)); err != nil || !again.Equal(whole) {
			t.Fatalf("shape %v came back as %v, %v", whole, again, err)
		}
		pairs, _ := parsePairs(record, local, whole)
		for _, p := range pairs {
			if !p.local.Inside(local) || !p.global.Inside(whole) || !p.local.Size.Equal(p.global.Size) {
				t.Fatalf("accepted %v in %v and %v", p, local, whole)
			}
		}
	})
}

func FuzzModelConfig(f *testing.F) {
	f.Add(`{"is_llamoe_config": true, "hidden_size": 32, "num_attention_heads": 8, "moe_num_experts": 4}`)
	f.Add("is_qwen2_config: yes\nno_rope_layer: 2\nmoe_config: &m {layers: [-1], top_k: 3}\nrope_scaling: *m\n")
	f.Add("num_hidden_layers: 9999999999\nis_qwen2_config: true\n? [a]\n: b")
	f.Fuzz(func(t *testing.T, text string) {
		doc, err := parseDocument([]byte(text))
		if err != nil {
			return
		}
		if c, err := parseModelConfig(doc); err == nil {
			spec := c.spec()
			if reasons := differences(spec, nearestConfig(spec).spec()); len(reasons) > 0 && spec.Layers[0].Attention.Rope.Dim > 0 && c.Layers%max(c.Qwen.NoRopeEvery, 1) == 0 {
				t.Fatalf("nanotron cannot express its own config: %v", reasons)
			}
		}
	})
}

func TestJSONWithAnEmoji(t *testing.T) {
	doc, err := parseDocument([]byte(`{"name": "\ud83d\ude00 \\ud83d\\ude00"}`))
	if want := "\U0001f600 \\ud83d\\ude00"; err != nil || doc["name"] != want {
		t.Errorf("got %q, %v; want %q", doc["name"], err, want)
	}
}

func TestFloatsAreFloatsToPyYAML(t *testing.T) {
	got, err := formatYAML(document{"a": []any{1e-6, 1e6, 10000.0, 1.5e-7, 0.02, 3, "no"}})
	want := "a:\n  - 1.0e-06\n  - 1.0e+06\n  - 10000.0\n  - 1.5e-07\n  - 0.02\n  - 3\n  - \"no\"\n"
	if err != nil || string(got) != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

// The wanted stages were computed by the loop in nanotron's build_model.
func TestStages(t *testing.T) {
	for _, test := range []struct {
		layers, vocab, pp int
		want              []int
	}{
		{4, 204, 2, []int{0, 0, 0, 0, 1, 1}},
		{4, 204, 5, []int{0, 0, 1, 2, 3, 4}},
		{3, 248, 2, []int{0, 0, 0, 0, 1}},
		{7, 76, 3, []int{0, 0, 0, 0, 1, 1, 2, 2, 2}},
		{2, 4000, 2, []int{0, 0, 0, 0}},
		{8, 16, 9, []int{0, 0, 1, 2, 3, 4, 5, 6, 7, 8}},
		{2, 16, 8, []int{0, 0, 1, 3}},
	} {
		c := &modelConfig{Hidden: 32, Intermediate: 40, Layers: test.layers, Vocab: test.vocab}
		// They leave out the final norm.
		if got := slices.Delete(stages(c, test.pp), test.layers+1, test.layers+2); !slices.Equal(got, test.want) {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}
