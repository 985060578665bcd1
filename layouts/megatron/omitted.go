package megatron

import (
	"cmp"
	"path"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// The rules by which what is stored is left out of the model.
const (
	ruleOptimizer  = "optimizer state"
	ruleRNG        = "RNG state"
	ruleTraining   = "other training state"
	ruleExtraState = "module state (_extra_state)"
	ruleFP8State   = "FP8 scaling state (_extra_state)"
	ruleBuffer     = "buffer that is computed again"
	rulePadding    = "vocabulary padding"
	ruleOtherFile  = "other file"
)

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

type omissions []layouts.Omission

func (o *omissions) add(rule, name string, bytes int64) {
	*o = append(*o, layouts.Omission{Rule: rule, Name: name, Bytes: bytes, Optimizer: rule == ruleOptimizer})
}

// addState accounts for what a top-level dictionary holds beside the weights.
func (o *omissions) addState(file string, rest *pickle.Dict) {
	seen := map[any]bool{}
	for _, entry := range rest.Entries {
		key, _ := entry.Key.(string)
		if rule, bytes := omissionRule(key), tensorBytes(entry.Value, seen); entry.Value != nil && (rule != "" || bytes > 0) {
			o.add(cmp.Or(rule, ruleTraining), file+": "+key, bytes)
		}
	}
}

// addFiles accounts for the files under a directory, but for those that are used. Such are the
// distributed optimizer's, a data loader's and Megatron-Bridge's.
func (o *omissions) addFiles(dir layouts.Dir, under string, used func(name string) bool) {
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
		return ruleOptimizer
	case isState || name == bridgeFile:
		return ruleTraining
	}
	return ruleOtherFile
}

// nameFP8State says what _extra_state holds in a run that has FP8. In others it is empty.
func nameFP8State(omitted []layouts.Omission, a *args) {
	for i := range omitted {
		if omitted[i].Rule == ruleExtraState && a.on("fp8") {
			omitted[i].Rule = ruleFP8State
		}
	}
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
