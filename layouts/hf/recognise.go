package hf

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Recognise reads a state dict in Hugging Face names as the model that config describes. If config
// is nil or of an unknown family, the model has no Spec.
func Recognise(config *model.Config, tensors map[string]*shard.Stored) (*layouts.Checkpoint, error) {
	return (&source{where: "the state dict", configName: "the config", config: config, tensors: tensors}).recognise(false)
}

// source is a state dict and its config, on their way to becoming a Checkpoint.
type source struct {
	where, configName string // for messages
	config            *model.Config
	tensors           map[string]*shard.Stored
	metadata          map[string]string
	saidFused         bool // by the user, or by our manifest

	spec         *model.Spec
	names        model.Names
	quantisation model.Quantisation
	unfused      int // slices taken so far from the fused tensors of an unknown family
	checkpoint   layouts.Checkpoint
}

func (s *source) warn(format string, args ...any) {
	s.checkpoint.Warnings = append(s.checkpoint.Warnings, fmt.Sprintf(format, args...))
}

func (s *source) recognise(asStored bool) (*layouts.Checkpoint, error) {
	err := s.refuseForeign()
	if err != nil {
		return nil, err
	}
	if s.quantisation, err = s.config.Quantisation(); err != nil {
		return nil, fmt.Errorf("%s: %w", s.configName, err)
	}
	if s.config != nil && !asStored {
		if s.spec, err = s.config.Spec(); err != nil && !errors.Is(err, model.ErrUnknownFamily) {
			return nil, fmt.Errorf("%s: %w", s.configName, err)
		}
	}
	s.checkpoint.Layout = Published.Name()
	if s.spec == nil {
		err = s.readPlain(asStored)
	} else {
		err = s.readFamily()
	}
	if err != nil {
		return nil, err
	}
	m := s.checkpoint.Model
	if found, err := m.Quantisation(); err == nil && found.Method == "" && s.quantisation.Method != "" {
		s.warn("%s says that the weights are %s, but they are not quantised; its quantization_config is left out", s.configName, s.quantisation.Method)
		m.Config = m.Config.Unquantised()
	}
	return &s.checkpoint, nil
}

// refuseForeign names the kinds of checkpoint that show in their tensors' names.
func (s *source) refuseForeign() error {
	var first, cause string
	for name := range s.tensors {
		switch {
		case first != "" && name > first:
		case strings.Contains(name, ".lora_A"):
			first, cause = name, loraAdvice
		case strings.HasSuffix(name, ".qweight"):
			first, cause = name, "is quantised with AWQ or GPTQ, which cannot be read; use the model's unquantised weights"
		}
	}
	if first != "" {
		return fmt.Errorf("%s: %s %s", s.where, first, cause)
	}
	return nil
}

func (s *source) readFamily() error {
	s.names, _ = s.config.Names() // the family is known
	if s.tensors[s.names.Of(s.spec, model.Param{Role: model.FinalNorm})] == nil {
		s.names.Prefix = s.storedPrefix()
	}
	if err := s.countMTP(); err != nil {
		return err
	}
	if err := s.findExpertForm(); err != nil {
		return err
	}
	left := maps.Clone(s.tensors)
	var binder shard.Binder
	for t := range s.names.Tensors(s.spec) {
		if err := s.bind(&binder, t, left); err != nil {
			return err
		}
	}
	values, err := binder.Values()
	if err != nil {
		return fmt.Errorf("%s: %w", s.where, err)
	}
	s.checkpoint.Model = &model.Model{Spec: s.spec, Config: s.config, Values: values}
	s.checkpoint.Ranks = &ranks{s.spec, s.names, s.quantisation, s.tensors}
	return s.carry(left)
}

// storedPrefix finds a language model that was saved without its wrapper, or with one that its
// config does not mention, such as those of DistributedDataParallel and torch.compile.
func (s *source) storedPrefix() string {
	for _, prefix := range []string{"", "language_model.", "module.", "_orig_mod."} {
		names := s.names
		if names.Prefix = prefix; s.tensors[names.Of(s.spec, model.Param{Role: model.FinalNorm})] != nil {
			return prefix
		}
	}
	return s.names.Prefix
}

// countMTP takes the number of prediction layers from the tensors: transformers saves a model
// without them, under a config that still announces them.
func (s *source) countMTP() error {
	stored := 0
	for s.tensors[s.names.Of(s.spec, model.Param{Role: model.MTPProjection, Layer: len(s.spec.Layers) + stored})] != nil {
		stored++
	}
	if stored == len(s.spec.MTP) || stored > model.MaxLayers {
		return nil
	}
	spec := s.spec.Clone()
	last := *spec.Layer(len(spec.Layers) + len(spec.MTP) - 1)
	spec.MTP = slices.Repeat([]model.Layer{last}, stored)
	config, err := model.ConfigFor(spec, s.config)
	if err != nil {
		return fmt.Errorf("%s: has %d multi-token-prediction layers: %w", s.where, stored, err)
	}
	s.warn("%s announces %d multi-token-prediction layers, but the weights have %d; the config follows the weights", s.configName, len(s.spec.MTP), stored)
	s.config = config
	s.spec, err = config.Spec()
	return err
}

// bind takes one tensor of the architecture, or its codes and scales, out of left.
func (s *source) bind(binder *shard.Binder, t model.Tensor, left map[string]*shard.Stored) error {
	q := s.quantisationOf(t.Name)
	if name, _ := q.Names(t.Name); left[name] == nil && (t.Presence != model.Required || s.isStoredAsHead(t)) {
		return nil
	}
	placements := t.Placements(q)
	held := map[string]*shard.Stored{}
	for _, p := range placements {
		if stored := left[p.Name]; stored != nil {
			held[p.Name] = stored
			delete(left, p.Name)
		}
	}
	if err := s.checkDType(t, q, held); err != nil {
		return err
	}
	for _, p := range placements {
		if stored := held[p.Name]; stored != nil && t.Presence == model.Unused {
			s.omit(unusedRule, p.Name, infoOf(stored))
		} else if stored != nil {
			s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(stored)...)
		}
	}
	if t.Presence == model.Unused {
		return nil
	}
	return binder.Bind(s.where, held, placements)
}

// isStoredAsHead reports whether t is a tied embedding that was saved under the head's name alone.
func (s *source) isStoredAsHead(t model.Tensor) bool {
	return s.spec.Tied && t.Param.Role == model.Embedding && s.tensors[s.names.Of(s.spec, model.Param{Role: model.Head})] != nil
}

// quantisationOf returns how a tensor is stored. A quantised model keeps some of its tensors plain.
func (s *source) quantisationOf(name string) model.Quantisation {
	if codes, scales := s.quantisation.Names(name); s.tensors[scales] != nil || codes != name && s.tensors[codes] != nil {
		return s.quantisation
	}
	return model.Quantisation{}
}

func (s *source) checkDType(t model.Tensor, q model.Quantisation, held map[string]*shard.Stored) error {
	name, scales := q.Names(t.Name)
	stored := held[name]
	if stored == nil {
		if s.tensors[t.Name+"_blocks"] != nil {
			return fmt.Errorf("%s: %s_blocks is MXFP4, but %s has no such quantization_config", s.where, t.Name, s.configName)
		}
		return nil // the binder says what is missing
	}
	var problem string
	switch dtype := stored.DType(); {
	case q.Method == "" && s.tensors[scales] != nil:
		problem = fmt.Sprintf("has FP8 scales, but %s has no such quantization_config", s.configName)
	case q.Method == "" && dtype.Size() == 1 && dtype.IsFloat():
		problem = fmt.Sprintf("is FP8, but its scales %s are missing; without them its values are meaningless", scales)
	case q.Method == "" && !dtype.IsFloat():
		problem = fmt.Sprintf("is %v; want a float type", dtype)
	case q.Method == model.FP8 && dtype != tensor.F8E4M3:
		problem = fmt.Sprintf("is %v, but has the FP8 scales %s; if it has been dequantised, remove them", dtype, scales)
	case q.Method == model.MXFP4 && dtype != tensor.U8:
		problem = fmt.Sprintf("is %v; want U8 for MXFP4", dtype)
	case q.Method != "" && (t.Param.Role == model.Embedding || t.Presence == model.Copy):
		problem = "is quantised, which is not supported for embeddings and their copies"
	default:
		return nil
	}
	return fmt.Errorf("%s: %s %s", stored.Chunks()[0].View.File.Name(), name, problem)
}

const unusedRule = "never read by transformers"

func infoOf(v shard.Value) tensor.Info { return tensor.Info{DType: v.DType(), Shape: v.Shape()} }

func (s *source) omit(rule, name string, info tensor.Info) {
	s.checkpoint.Omitted = append(s.checkpoint.Omitted, layouts.Omission{Rule: rule, Name: name, Bytes: info.Size()})
}

// carry accounts for the tensors that the architecture has no place for.
func (s *source) carry(left map[string]*shard.Stored) error {
	m, usual := s.checkpoint.Model, s.usualNames()
	var strangers []string
	for _, name := range slices.Sorted(maps.Keys(left)) {
		stored := left[name]
		switch {
		case strings.HasSuffix(name, "rotary_emb.inv_freq"):
			s.omit("rotary inv_freq buffer", name, infoOf(stored))
			continue
		case usual[numbersHidden(name)] && stored.Shape().Elements() > 0, m.Values[name] != nil:
			return fmt.Errorf("%s: %s has no place in the model that %s describes; is it the right config?", s.where, name, s.configName)
		case strings.HasPrefix(name, strings.TrimSuffix(s.names.Layer(0), "0.")):
			strangers = append(strangers, name)
		}
		m.Values[name], m.Carried = stored, append(m.Carried, name)
		s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(stored)...)
	}
	if len(strangers) > 0 {
		s.warn("%d tensors in the layers, such as %s, are no part of %s: they are carried, but no forward pass uses them",
			len(strangers), strconv.Quote(strangers[0]), s.config.Family())
	}
	return nil
}

// usualNames returns the names that the family could give to a parameter, with their numbers hidden.
// A tensor so named that is left over, such as a ninth expert of eight, contradicts the config.
func (s *source) usualNames() map[string]bool {
	usual := map[string]bool{}
	for _, role := range model.Roles() {
		usual[numbersHidden(s.names.Of(s.spec, model.Param{Role: role}))] = true
	}
	for _, name := range []string{gateUpName, downName} {
		usual[numbersHidden(s.names.ExpertModule(0)+name)] = true
	}
	return usual
}

var number = regexp.MustCompile(`\.\d+\.`)

func numbersHidden(name string) string { return number.ReplaceAllString(name, ".N.") }
