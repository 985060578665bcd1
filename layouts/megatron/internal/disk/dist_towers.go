package disk

import (
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// LanguagePrefix begins the language model's names in a multimodal checkpoint.
const LanguagePrefix = "language_model."

// A TowerTensor lies beside the language model.
type TowerTensor struct {
	shard.Placement
	// Stacked says that its first axis counts layers.
	Stacked bool
	// OfMegatron says that it belongs to a module of Megatron's, which will not load without its _extra_state.
	OfMegatron bool
}

// TakeTowers returns what a torch_dist checkpoint holds beside its language model, or nil if that is
// all. The language model is left under its usual names.
func (s *Saved) TakeTowers() State {
	all := s.Stages[0][0]
	if len(s.Stages) > 1 || all.Chunks[0][LanguagePrefix+EmbeddingName] == nil {
		return nil
	}
	language, towers := State{}, State{}
	for name, stored := range all.Chunks[0] {
		if rest, ok := strings.CutPrefix(name, LanguagePrefix); ok {
			language[rest] = stored
		} else {
			towers[name] = stored
		}
	}
	all.Chunks[0] = language
	return towers
}

// withTowers moves a language model's items under its prefix, and adds those of the towers.
func withTowers(chunks []distChunk, objects []dcp.Value, values shard.Values, towers []TowerTensor) ([]distChunk, []dcp.Value, error) {
	for i := range chunks {
		name := LanguagePrefix + chunks[i].tensor.Name
		chunks[i].tensor.Name, chunks[i].part.Tensor.Name = name, name
	}
	for i := range objects {
		objects[i].Name = LanguagePrefix + objects[i].Name
	}
	for _, t := range towers {
		globals, err := values.Tensors([]shard.Placement{t.Placement})
		if err != nil {
			return nil, nil, err
		}
		global, outer := globals[0], tensor.Shape{}
		if t.Stacked {
			outer = global.Shape[:1]
		}
		if len(global.Shape) == len(outer) || global.Size() == 0 { // It has no rows to cut into bands.
			chunks = append(chunks, distChunk{dcp.Part{Tensor: global.Info, Box: tensor.Whole(global.Shape)}, global})
		} else {
			chunks = appendChunks(chunks, global, outer)
		}
		if t.OfMegatron {
			states := appendExtraStates(nil, global.Name, outer)
			objects = append(objects, slices.DeleteFunc(states, func(v dcp.Value) bool { return strings.Contains(v.Name, ".core_attention.") })...)
		}
	}
	return chunks, objects, nil
}
