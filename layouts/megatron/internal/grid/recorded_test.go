package grid

import (
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
)

func TestRecordedPipelines(t *testing.T) {
	words, _ := args.FromPlain([]any{[]any{"embedding", "decoder"}, []any{"decoder", "decoder", "mtp"}, []any{"loss"}})
	for _, c := range []struct {
		name            string
		values          map[string]any
		pp, vpp, layers int
		chunks          []int
		afterMTP        int
	}{
		{"even", nil, 2, 2, 8, []int{2, 2, 2, 2}, 0},
		{"a short first stage", map[string]any{"decoder_first_pipeline_num_layers": 1}, 3, 1, 7, []int{1, 3, 3}, 0},
		{"the ends count", map[string]any{"account_for_embedding_in_pipeline_split": true, "account_for_loss_in_pipeline_split": true}, 2, 2, 6, []int{1, 2, 2, 1}, 0},
		{"abbreviated", map[string]any{layoutKey: "Et*3|(tt|)*3,m|L"}, 3, 2, 9, []int{3, 2, 2, 2, 0, 0}, 1},
		{"words", map[string]any{layoutKey: words}, 3, 1, 3, []int{1, 2, 0}, 1},
		{"another depth", map[string]any{layoutKey: "Ett|tL"}, 2, 1, 4, nil, 0},
		{"endless", map[string]any{layoutKey: "E(t*9999|)*99999999999999999999L"}, 2, 1, 4, nil, 0},
	} {
		a, p := &args.Args{Values: c.values}, Pipeline{PP: c.pp, VPP: c.vpp}
		if chunks, after := p.RecordedChunks(a, c.layers), p.RecordedAfterMTP(a); !slices.Equal(chunks, c.chunks) || after != c.afterMTP {
			t.Errorf("%s: chunks %v with %d after MTP, want %v with %d", c.name, chunks, after, c.chunks, c.afterMTP)
		}
	}
}

func FuzzRecordedLayout(f *testing.F) {
	f.Add("Et*3|(tt|)*29,m|L")
	f.Fuzz(func(t *testing.T, text string) {
		a, p := &args.Args{Values: map[string]any{layoutKey: text}}, Pipeline{PP: 16, VPP: 2}
		if chunks, after := p.RecordedChunks(a, 61), p.RecordedAfterMTP(a); chunks != nil && (len(chunks) != 32 || Sum(chunks) != 61) || after < 0 || after > 31 {
			t.Errorf("chunks %v with %d after MTP", chunks, after)
		}
	})
}
