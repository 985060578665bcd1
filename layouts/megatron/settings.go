package megatron

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
)

// settings gather a checkpoint's args and the flags that would give them. Settings that are off are
// recorded too, so that they replace what the source's args said.
type settings struct {
	values map[string]any
	flags  []string
}

// add records a setting whose flag is spelled like its key.
func (s *settings) add(key string, value any) {
	s.record(key, value)
	s.flag(flagName(key), value)
}

func flagName(key string) string { return "--" + strings.ReplaceAll(key, "_", "-") }

// addUnless leaves out the flag of a setting that has its default value.
func (s *settings) addUnless(key string, value, standard any) {
	if value == standard {
		s.record(key, value)
	} else {
		s.add(key, value)
	}
}

func (s *settings) record(key string, value any) {
	if s.values == nil {
		s.values = map[string]any{}
	}
	if list, ok := value.([]int); ok {
		items := make([]any, len(list))
		for i, n := range list {
			items[i] = n
		}
		value = &pickle.List{Items: items}
	}
	s.values[key] = value
}

func (s *settings) flag(name string, value any) {
	switch v := value.(type) {
	case nil:
	case bool:
		if v {
			s.flags = append(s.flags, name)
		}
	case []int:
		s.flag(name, "["+commas(v)+"]")
	default:
		s.flags = append(s.flags, name+" "+shellQuote(fmt.Sprint(v)))
	}
}

var shellSafe = regexp.MustCompile(`^[\w.,+-]+$`)

func shellQuote(word string) string {
	if shellSafe.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// args returns the Namespace of the settings, laid over others that it inherits.
func (s *settings) args(inherited map[string]any) *pickle.Object {
	values, dict := merged(inherited, s.values), &pickle.Dict{}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		dict.Add(key, values[key])
	}
	return pickle.Namespace(dict)
}

// ifSet returns the value, or None.
func ifSet(set bool, value any) any { return pick(set, value, nil) }

func pick[T any](first bool, a, b T) T {
	if first {
		return a
	}
	return b
}

// flagsText returns the file of flags. Nothing in it comes from the source but numbers and quoted names.
func (p *plan) flagsText() []byte {
	d := p.dialect
	comments := slices.Concat([]string{
		"The flags with which " + d.kind.framework() + " loads this checkpoint. Split them as a shell would:",
		"    grep -v '^#' " + flagsFile + " | xargs torchrun ... pretrain_gpt.py --load THIS_DIRECTORY ...",
		"The weights are " + torchDType(p.dtype()) + ". Precision, tokenizer, data and optimizer flags are yours to add.",
	}, applying(
		caveat{d.kind == kindDist, "Any grid loads it."},
		caveat{d.kind != kindDist, "Keep the grid, --transformer-impl and --moe-grouped-gemm: where names do not match, the loader keeps random weights."},
		caveat{d.kind != kindDist, "The loader may list missing _extra_state keys, which hold no weights. Any other missing key is a fault."},
		caveat{d.kind == kindMindSpeed, "Add --finetune, since there is no optimizer state, and the --spec of the model's own MindSpeed script."},
		caveat{d.kind != kindMindSpeed, "For release 0.13 leave out --padded-vocab-size: it pads the tokenizer's size, which must then give the same number."},
		caveat{d.kind != kindMindSpeed && p.arch.attention.IsLatent(), "That release has no --rope-type either, and takes YaRN's original length from --max-position-embeddings."},
		caveat{p.settings.values["rotary_seq_len_interpolation_factor"] != nil, "Before release 0.19 pretrain_gpt.py ignores --rotary-seq-len-interpolation-factor."},
		caveat{len(p.arch.MTP) > 0 && d.kind == kindTorch, "The MTP layer is named " + d.mtpModule + "; releases from 0.17 on want " + mtpModelLayer + ", and earlier ones " + mtpTransformerLayer + "."},
		caveat{p.grid.tp > 1, "To train, add --sequence-parallel."},
		caveat{p.arch.VocabPadded, "The true vocabulary is not known: --vocab-size counts padding rows too."},
	), p.trainingComments())
	for _, warning := range p.warnings {
		comments = append(comments, "Note: "+warning+".")
	}
	var text strings.Builder
	for _, comment := range comments {
		fmt.Fprintln(&text, "#", strings.Map(func(r rune) rune { return pick(r < ' ', ' ', r) }, comment))
	}
	fmt.Fprintln(&text, strings.Join(p.settings.flags, "\n"))
	return []byte(text.String())
}
