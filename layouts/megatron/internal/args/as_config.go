package args

import (
	"encoding/json"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/model"
)

// Config reads args that a converter copied from a Hugging Face config.
func (a *Args) Config() (*model.Config, error) {
	// The converter drops nulls, of which only this one differs from the key's default.
	values := map[string]any{"q_lora_rank": nil}
	// The stored rows settle the vocabulary, and MindSpeed gives the other two keys another meaning.
	without := []string{"vocab_size", "qk_head_dim", "router_bias"}
	for key, value := range a.Plain() {
		if plain, ok := toJSON(value, true); ok && !slices.Contains(without, key) {
			values[key] = plain
		}
	}
	text, err := json.Marshal(values)
	if err != nil {
		return nil, err
	}
	return model.ParseConfig(text)
}

// toJSON converts a scalar, or a list of scalars if lists are allowed.
func toJSON(value any, lists bool) (any, bool) {
	switch v := value.(type) {
	case bool, int, string:
		return v, true
	case float64:
		return v, !math.IsNaN(v) && !math.IsInf(v, 0)
	}
	items, ok := pickle.AsSlice(value)
	return append([]any{}, items...), ok && lists && !slices.ContainsFunc(items, func(item any) bool {
		_, scalar := toJSON(item, false)
		return !scalar
	})
}
