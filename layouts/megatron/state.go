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
		if stored := findBySuffix(state, suffix); stored != nil {
			return stored.Shape()
		}
	}
	return nil
}

// findBySuffix returns the value of the first name that ends in suffix.
func findBySuffix[T any](named map[string]T, suffix string) T {
	first := ""
	for name := range named {
		if strings.HasSuffix(name, suffix) && (first == "" || name < first) {
			first = name
		}
	}
	return named[first]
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

func checkWeight(where string, info tensor.Info) error {
	if !info.DType.IsFloat() || info.DType.Size() < 2 {
		return fmt.Errorf("%s: %s is %v; want BF16, F16 or F32 weights", where, info.Name, info.DType)
	}
	return nil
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
		Model:      &model.Model{Spec: r.spec, Values: values, Padding: padding.Take(values), Unknown: r.unknown},
		ConfigKeys: r.args.configKeys(),
		Native:     &native{dialect: d, grid: g, args: r.args},
	}
	for _, end := range []struct {
		role model.Role
		name string
	}{{model.Embedding, embeddingName}, {model.Head, headName}} {
		if value := values[model.Param{Role: end.role}.String()]; value != nil && vocabRows > r.spec.Vocab {
			padding := tensor.Info{DType: value.DType(), Shape: tensor.Shape{vocabRows - r.spec.Vocab, r.spec.Hidden}}
			c.Omitted = append(c.Omitted, layouts.Omission{Rule: rulePadding, Name: end.name, Bytes: padding.Size()})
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
