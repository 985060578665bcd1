package megatron

import (
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// checkpointVersion has been 3.0 since 2021. Older versions order the rows of QKV differently.
const checkpointVersion = 3.0

// The rules by which what is stored is left out of the model.
const (
	ruleOptimizer  = "optimizer state"
	ruleRNG        = "RNG state"
	ruleTraining   = "other training state"
	ruleExtraState = "FP8 scaling state (_extra_state)"
	ruleBuffer     = "buffer that is computed again"
	rulePadding    = "vocabulary padding"
)

const (
	embeddingName = "embedding.word_embeddings.weight"
	finalNormName = "decoder.final_layernorm.weight"
	headName      = "output_layer.weight"
)

// A stateDict holds the weights of one site by name.
type stateDict map[string]*shard.Stored

type stateDicts []stateDict

// find returns the shape of a tensor whose name ends in suffix, or nil.
func (all stateDicts) find(suffix string) tensor.Shape {
	for _, state := range all {
		first := ""
		for name := range state {
			if strings.HasSuffix(name, suffix) && (first == "" || name < first) {
				first = name
			}
		}
		if first != "" {
			return state[first].Shape()
		}
	}
	return nil
}

func (s stateDict) hasPrefix(prefix string) bool {
	for name := range s {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}

// embeddingRows returns the rows of the embedding, which where must hold.
func (s stateDict) embeddingRows(where string) (int, error) {
	embedding := s[embeddingName]
	if embedding == nil || len(embedding.Shape()) != 2 || embedding.Shape()[0] > maxSize {
		return 0, fmt.Errorf("%s: it has no matrix %s; moeckpt reads the checkpoints of GPTModel", where, embeddingName)
	}
	return embedding.Shape()[0], nil
}

// omissionRule says why what is stored under a name is no weight, or returns "" if it may be one.
func omissionRule(name string) string {
	first, _, _ := strings.Cut(name, ".")
	switch {
	case first == "optimizer" || strings.HasPrefix(first, "chained_") || strings.HasPrefix(first, "distrib_optim"):
		return ruleOptimizer
	case strings.HasPrefix(name, "rng_state"):
		return ruleRNG
	case strings.HasPrefix(name, "rerun_state_machine"):
		return ruleTraining
	case strings.Contains(name, "_extra_state"):
		return ruleExtraState
	case strings.HasSuffix(name, ".inv_freq") || strings.HasSuffix(name, ".local_tokens_per_expert"):
		return ruleBuffer
	}
	return ""
}

func omission(rule, name string, bytes int64) layouts.Omission {
	return layouts.Omission{Rule: rule, Name: name, Bytes: bytes, Optimizer: rule == ruleOptimizer}
}

func checkWeight(where string, info tensor.Info) error {
	if !info.DType.IsFloat() || info.DType.Size() < 2 {
		return fmt.Errorf("%s: %s is %v; want BF16, F16 or F32 weights", where, info.Name, info.DType)
	}
	return nil
}

// tensorBytes adds up the tensors inside a value, but for those in containers already seen.
func tensorBytes(value any, seen map[any]bool) (total int64) {
	for queue := []any{value}; len(queue) > 0; queue = queue[1:] {
		identity, inside := queue[0], []any(nil)
		switch v := queue[0].(type) {
		case tensor.View:
			total += v.Size()
		case pickle.Tuple:
			if len(v) > 0 {
				identity, inside = &v[0], v
			}
		case *pickle.List:
			inside = v.Items
		case *pickle.Dict, *pickle.Object:
			if dict, _ := pickle.AsDict(v); dict != nil && !seen[dict] {
				identity = dict
				for _, entry := range dict.Entries {
					inside = append(inside, entry.Value)
				}
			}
		}
		if len(inside) > 0 && !seen[identity] {
			seen[identity], queue = true, append(queue, inside...)
		}
	}
	return total
}

// argsOf returns the args of a top-level dictionary.
func argsOf(file string, root any) *args {
	namespace, _ := pickle.Get[any](root, "args")
	a := newArgs(file, namespace)
	if value, ok := pickle.Get[any](root, "checkpoint_version"); ok {
		if version, _ := pickle.AsFloat(value); version != checkpointVersion {
			a.failf("checkpoint_version is %s; moeckpt reads %.1f", show(value), checkpointVersion)
		}
	}
	return a
}

// checkpoint gathers what reading found. It proves that every parameter is there.
func (r *reading) checkpoint(binder *shard.Binder, d dialect, g grid, vocabRows int) (*layouts.Checkpoint, error) {
	if r.args.err != nil {
		return nil, r.args.err
	}
	values, err := binder.Values()
	if err != nil {
		return nil, err
	}
	for param := range r.spec.Params() {
		if values[param.String()] == nil {
			return nil, fmt.Errorf("%s: the args describe a %v, which no rank holds", r.args.file, param)
		}
	}
	c := &layouts.Checkpoint{
		Layout: string(r.kind), Grid: g.public(), Dialect: d.public(), Warnings: r.warnings,
		Model:  &model.Model{Spec: r.spec, Values: values, Padding: padding.Take(values), Unknown: r.unknown},
		Native: &native{dialect: d, grid: g, args: r.args},
	}
	for _, end := range []struct {
		role model.Role
		name string
	}{{model.Embedding, embeddingName}, {model.Head, headName}} {
		if value := values[model.Param{Role: end.role}.String()]; value != nil && vocabRows > r.spec.Vocab {
			padding := tensor.Info{DType: value.DType(), Shape: tensor.Shape{vocabRows - r.spec.Vocab, r.spec.Hidden}}
			c.Omitted = append(c.Omitted, omission(rulePadding, end.name, padding.Size()))
		}
	}
	return c, nil
}

// grid returns the sizes that the args record. It knows nothing yet of the layers in each chunk.
func (a *args) grid() grid {
	g := grid{tp: a.size("tensor_model_parallel_size", 1, maxHeads), ep: a.size("expert_model_parallel_size", 1, maxRanks)}
	g.etp = a.size("expert_tensor_parallel_size", g.tp, maxHeads)
	g.pp = a.size("pipeline_model_parallel_size", 1, maxLayers)
	g.vpp = a.size("virtual_pipeline_model_parallel_size", 1, maxLayers)
	return g
}
