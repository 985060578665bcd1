// Package disk owns Megatron's two containers, torch and torch_dist: finding an iteration, reading what it
// holds as named tensors, and laying named tensors out in files. It knows no architecture.
package disk

import (
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Saved is what an iteration's directory holds.
type Saved struct {
	Args      *args.Args
	Iteration int
	// Stages lists the ranks of each pipeline stage, of which the first TP are one tensor group. A
	// torch_dist checkpoint has one stage of one rank, which holds the global tensors.
	Stages [][]*Rank
	TP     int
	// Tensors lists the stored weights, and Omitted accounts for all else.
	Tensors []tensor.View
	Omitted Omissions
	// Common is the top-level dictionary, and in torch that of the first rank.
	Common any
	// OptimizerTensors and OptimizerObjects are what the index of torch_dist says of the optimizer's state.
	OptimizerTensors []*dcp.Tensor
	OptimizerObjects []dcp.Object
}

// A Rank is the weights of one rank.
type Rank struct {
	grid.Rank
	Stage int
	File  string
	// Chunks has a state dict for each virtual stage.
	Chunks States
	// Optimizer is the entry of that name in a torch file.
	Optimizer any
}

// Chunks returns one rank's share of each pipeline chunk, in the order of the model.
func (s *Saved) Chunks() (chunks States) {
	for v := range s.Stages[0][0].Chunks {
		for _, stage := range s.Stages {
			chunks = append(chunks, stage[0].Chunks[v])
		}
	}
	return chunks
}

// VocabRows counts the embedding's rows on all tensor ranks.
func (s *Saved) VocabRows() (rows int, err error) {
	for _, r := range s.Stages[0][:s.TP] {
		embedding := r.Chunks[0][EmbeddingName]
		if embedding == nil || len(embedding.Shape()) != 2 || embedding.Shape()[0] > args.MaxSize {
			return 0, fmt.Errorf("%s: it has no matrix %s; moeckpt reads the checkpoints of GPTModel", r.File, EmbeddingName)
		}
		rows += embedding.Shape()[0]
	}
	return rows, nil
}

// The names that the containers treat specially.
const (
	EmbeddingName = "embedding.word_embeddings.weight"
	FinalNormName = "decoder.final_layernorm.weight"
	// HybridFinalNormName takes its place in a HybridModel.
	HybridFinalNormName = "decoder.final_norm.weight"
	HeadName            = "output_layer.weight"
	// DistExperts begins the names of the global tensors that have an axis of experts.
	DistExperts = "mlp.experts.experts."
)

// A State is a state dict: the weights of one pipeline chunk on one rank, by name.
type State map[string]*shard.Stored

// States is several of them.
type States []State

// Find returns the shape of a tensor whose name ends in suffix, or nil.
func (all States) Find(suffix string) tensor.Shape {
	for _, state := range all {
		if stored := FindBySuffix(state, suffix); stored != nil {
			return stored.Shape()
		}
	}
	return nil
}

// FindBySuffix returns the value of the first name that ends in suffix.
func FindBySuffix[T any](named map[string]T, suffix string) T {
	first := ""
	for name := range named {
		if strings.HasSuffix(name, suffix) && (first == "" || name < first) {
			first = name
		}
	}
	return named[first]
}

// HasPrefix reports whether any name begins with prefix.
func (s State) HasPrefix(prefix string) bool {
	for name := range s {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}

// CountLayers returns how many layers a state dict numbers. They restart at 0 in each.
func (s State) CountLayers() int { return s.CountNumbered("decoder.layers.") }

// CountNumbered counts the modules of a list, such as "mtp.layers.".
func (s State) CountNumbered(prefix string) int {
	numbers := map[string]bool{}
	for name := range s {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			number, _, _ := strings.Cut(rest, ".")
			numbers[number] = true
		}
	}
	return len(numbers)
}

func checkWeight(where string, info tensor.Info) error {
	if strings.HasSuffix(info.Name, ".router.tid2eid") {
		if info.DType != tensor.I32 && info.DType != tensor.I64 {
			return fmt.Errorf("%s: %s is %v; want a table of I32 or I64", where, info.Name, info.DType)
		}
		return nil
	}
	if !info.DType.IsFloat() || info.DType.Size() < 2 {
		return fmt.Errorf("%s: %s is %v; want BF16, F16 or F32 weights", where, info.Name, info.DType)
	}
	return nil
}

// checkpointVersion has been 3.0 since 2021. Older versions order the rows of QKV differently.
const checkpointVersion = 3.0

// argsOf returns the args of a top-level dictionary.
func argsOf(file string, root any) *args.Args {
	namespace, _ := pickle.Get[any](root, "args")
	a := args.New(file, namespace)
	if value, ok := pickle.Get[any](root, "checkpoint_version"); ok {
		if version, _ := pickle.AsFloat(value); version != checkpointVersion {
			a.Failf("checkpoint_version is %s; moeckpt reads %.1f", args.Show(value), checkpointVersion)
		}
	}
	return a
}

// Common returns a top-level dictionary that has no weights yet.
func Common(namespace *pickle.Object, iteration int) *pickle.Dict {
	root := &pickle.Dict{}
	root.Add("args", namespace)
	root.Add("checkpoint_version", checkpointVersion)
	root.Add("iteration", iteration)
	return root
}
