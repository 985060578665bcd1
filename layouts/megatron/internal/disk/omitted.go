package disk

import (
	"cmp"
	"path"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/pickled"
)

// The rules by which what is stored is left out of the model, besides those of package omit.
const (
	ruleRNG        = "RNG state"
	ruleExtraState = "module state (_extra_state)"
	ruleFP8State   = "FP8 scaling state (_extra_state)"
	ruleOtherFile  = "other file"
)

// omissionRule says why what is stored under a name is no weight, or returns "" if it may be one.
func omissionRule(name string) string {
	first, _, _ := strings.Cut(name, ".")
	switch {
	case first == "optimizer" || strings.HasPrefix(first, "chained_") || strings.HasPrefix(first, "distrib_optim"):
		return omit.OptimizerState
	case strings.HasPrefix(name, "rng_state"):
		return ruleRNG
	case strings.HasPrefix(name, "rerun_state_machine"):
		return omit.TrainingState
	case strings.Contains(name, "_extra_state"):
		return ruleExtraState
	case strings.HasSuffix(name, ".inv_freq") || strings.HasSuffix(name, ".local_tokens_per_expert"):
		return omit.RecomputedBuffer
	}
	return ""
}

// Omissions accounts for what is stored and is no weight.
type Omissions []layouts.Omission

func (o *Omissions) add(rule, name string, bytes int64) {
	*o = append(*o, layouts.Omission{Rule: rule, Name: name, Bytes: bytes, Optimizer: rule == omit.OptimizerState})
}

// addState accounts for what a top-level dictionary holds beside the weights.
func (o *Omissions) addState(file string, rest *pickle.Dict) {
	seen := map[any]bool{}
	for _, entry := range rest.Entries {
		key, _ := entry.Key.(string)
		if rule, bytes := omissionRule(key), pickled.TensorBytes(entry.Value, seen); entry.Value != nil && (rule != "" || bytes > 0) {
			o.add(cmp.Or(rule, omit.TrainingState), file+": "+key, bytes)
		}
	}
}

// addFiles accounts for the unused files under a directory, such as the distributed optimizer's.
func (o *Omissions) addFiles(dir layouts.Dir, under string, used func(name string) bool) {
	entries, _ := dir.List(under) // a directory that cannot be listed holds no weights that we need
	for _, entry := range entries {
		name := path.Join(under, entry.Name())
		if used(name) || strings.HasPrefix(name, "tokenizer/") && tokenizerName.MatchString(entry.Name()) {
			continue
		}
		if entry.IsDir() {
			o.addFiles(dir, name, used)
		} else if info, err := dir.Stat(name); err == nil && info.Mode().IsRegular() {
			o.add(fileRule(entry.Name()), name, info.Size())
		}
	}
}

func fileRule(name string) string {
	switch isState := path.Ext(name) == ".pt"; {
	case isState && strings.Contains(name, "optim"):
		return omit.OptimizerState
	case isState || path.Ext(name) == ".yaml":
		return omit.TrainingState
	}
	return ruleOtherFile
}

// NameFP8State says what _extra_state holds in a run that has FP8. In others it is empty.
func (o *Omissions) NameFP8State() {
	for i, omitted := range *o {
		if omitted.Rule == ruleExtraState {
			(*o)[i].Rule = ruleFP8State
		}
	}
}
