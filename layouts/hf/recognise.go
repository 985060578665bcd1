package hf

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/hashtable"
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
	tensors           stateDict
	metadata          map[string]string
	saidFused         bool // by the user, or by our manifest

	spec       *model.Spec
	names      model.Names
	schemes    schemes.Set
	unfused    int // slices taken so far from the fused tensors of an unknown family
	checkpoint layouts.Checkpoint
}

func (s *source) warn(format string, args ...any) {
	s.checkpoint.Warnings = append(s.checkpoint.Warnings, fmt.Sprintf(format, args...))
}

func (s *source) recognise(asStored bool) (*layouts.Checkpoint, error) {
	err := s.refuseForeign()
	if err != nil {
		return nil, err
	}
	if s.schemes, err = s.config.Schemes(); err != nil && s.tensors.lookQuantised() {
		return nil, fmt.Errorf("%s: %w", s.configName, err)
	}
	s.checkpoint.Layout = Published.Name()
	if s.config != nil && !asStored {
		untouched := *s
		switch err := s.readFamily(); {
		case errors.Is(err, model.ErrUnknownFamily):
		case err != nil && isLenient(untouched.config):
			*s = untouched
			s.warn("this is no %s language model that moeckpt can describe, so it is read as a plain state dict: %v", s.config.Family(), err)
		case err != nil:
			return nil, err
		}
	}
	if s.spec == nil {
		if err := s.readPlain(asStored); err != nil {
			return nil, err
		}
	}
	if err := s.checkpoint.Model.CheckDecodable(); err != nil && s.schemes != nil {
		s.warn("%v; the quantised tensors can be moved as they are stored, but not decoded", err)
	}
	if s.config.Unquantised() != s.config && !s.checkpoint.Model.Quantised() {
		s.warn("%s describes quantised weights, but these are not quantised; its quantization_config is left out", s.configName)
	}
	return &s.checkpoint, nil
}

func isLenient(config *model.Config) bool {
	return slices.ContainsFunc(model.Families(), func(f model.Family) bool { return f.Lenient && f.Name == config.Family() })
}

// refuseForeign refuses LoRA adapters, AWQ, GPTQ and reordered groups, which show in their tensors' names.
func (s *source) refuseForeign() error {
	var first, cause string
	for name := range s.tensors {
		switch {
		case first != "" && name > first:
		case strings.Contains(name, ".lora_A"):
			first, cause = name, ""
		case strings.HasSuffix(name, ".weight_g_idx"):
			first, cause = name, "assigns columns to groups out of order (actorder), which cannot be read; use the model's unquantised weights"
		case strings.HasSuffix(name, ".qweight"):
			first, cause = name, "is quantised with AWQ or GPTQ, which cannot be read; use the model's unquantised weights"
		}
	}
	if first != "" && cause == "" {
		return lora.NoModel(s.where, first)
	} else if first != "" {
		return fmt.Errorf("%s: %s %s", s.where, first, cause)
	}
	return nil
}

func (s *source) readFamily() (err error) {
	if s.spec, err = s.config.Spec(); err != nil {
		return fmt.Errorf("%s: %w", s.configName, err)
	}
	s.names = s.storedNames()
	if err := s.countMTP(); err != nil {
		return err
	}
	if err := s.findExpertForm(); err != nil {
		return err
	}
	s.findMTPExpertForm()
	untouched := *s
	if err = s.readTensors(); err != nil && len(s.spec.MTP) > 0 {
		*s = untouched
		err = s.readUnlikeMTP(err)
	}
	return err
}

// readTensors binds the parameters and accounts for all else.
func (s *source) readTensors() error {
	left := maps.Clone(s.tensors)
	var binder shard.Binder
	for t := range s.storedTensors() {
		if err := s.bind(&binder, t, left); err != nil {
			return err
		}
	}
	values, err := binder.Values()
	if err != nil {
		return fmt.Errorf("%s: %w", s.where, err)
	}
	maps.Copy(values, hashtable.As(tensor.I64, s.spec, values))
	s.checkpoint.Model = &model.Model{Spec: s.spec, Config: s.config, Values: values, StackedMTP: s.stackedMTP()}
	s.checkpoint.Ranks = &ranks{spec: s.spec, names: s.names, schemes: s.schemes, tensors: s.tensors}
	if err := s.takeCopies(left); err != nil {
		return err
	}
	return s.carry(left)
}

// storedNames returns the family's names, or a variant of them that the tensors have. A language model may have been
// saved without its wrapper, or with one that its config does not mention, such as those of DistributedDataParallel and torch.compile.
func (s *source) storedNames() model.Names {
	published, _ := s.config.Names() // the family is known
	best, fewest := published, s.missing(published)
	for _, names := range append([]model.Names{published}, published.Variants...) {
		for _, names.Prefix = range []string{names.Prefix, "", "language_model.", "module.", "_orig_mod."} {
			if fewest == 0 || s.tensors[names.Of(s.spec, model.Param{Role: model.FinalNorm})] == nil {
				continue
			}
			if missing := s.missing(names); missing < fewest {
				best, fewest = names.For(s.spec), missing
			}
		}
	}
	return best
}

// missing counts the norms and vectors that are not stored under these names. Matrices may be fused or quantised, so they tell less;
// the one that counts is all that two of DeepSeek-V4's variants differ in.
func (s *source) missing(names model.Names) (count int) {
	absent := func(p model.Param) {
		class := p.Role.Class()
		tells := class != model.ClassProjection && class != model.ClassMatrix || p.Role == model.IndexerHeadWeights
		if tells && s.tensors[names.Of(s.spec, p)] == nil {
			count++
		}
	}
	absent(model.Param{Role: model.FinalNorm})
	for i, layer := range s.spec.Layers {
		for _, block := range layer.Blocks() {
			for p := range s.spec.BlockParams(i, block) {
				if p.Role.OfExpert() {
					break
				}
				absent(p)
			}
		}
	}
	return count
}

// bind takes one tensor of the architecture, or all its parts, out of left.
func (s *source) bind(binder *shard.Binder, t model.Tensor, left map[string]*shard.Stored) error {
	scheme := s.tensors.schemeOf(s.schemes, t.Name)
	if err := s.checkDType(t, scheme); err != nil {
		return err
	}
	placements := t.PlacementsIn(scheme)
	held := map[string]*shard.Stored{}
	for _, p := range placements {
		stored := left[p.Name]
		if stored == nil {
			continue
		}
		held[p.Name] = stored
		if delete(left, p.Name); t.Presence == model.Unused {
			s.omit(unusedRule, p.Name, infoOf(stored))
		} else {
			s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(stored)...)
		}
	}
	if t.Presence == model.Unused {
		return nil
	}
	return binder.Bind(s.where, held, placements)
}

const unusedRule = "never read by transformers"

func infoOf(v shard.Value) tensor.Info { return tensor.Info{DType: v.DType(), Shape: v.Shape()} }

func (s *source) omit(rule, name string, info tensor.Info) {
	s.checkpoint.Omitted = append(s.checkpoint.Omitted, layouts.Omission{Rule: rule, Name: name, Bytes: info.Size()})
}

// carry accounts for the tensors that the architecture has no place for.
func (s *source) carry(left map[string]*shard.Stored) error {
	if len(left) == 0 {
		return nil
	}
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
		case s.schemes != nil && schemes.IsCalibration(name):
		case s.names.LayerOf(name) >= 0:
			strangers = append(strangers, name)
		}
		s.carryAs(name, stored)
	}
	if len(strangers) > 0 {
		s.warn("%d tensors in the layers, such as %s, are no part of %s: they are carried, but no forward pass uses them",
			len(strangers), strconv.Quote(strangers[0]), s.config.Family())
	}
	return nil
}

func (s *source) carryAs(name string, stored *shard.Stored) {
	m := s.checkpoint.Model
	m.Values[name], m.Carried = stored, append(m.Carried, name)
	s.checkpoint.Tensors = append(s.checkpoint.Tensors, shard.Views(stored)...)
}

// commonRoles are those that configs of many families switch on and off. The others belong to a few families, and
// elsewhere a tensor of such a name is an addition, such as an indexer that the config runs the model without.
var commonRoles = []model.Role{
	model.Embedding, model.FinalNorm, model.Head, model.AttentionNorm, model.MLPNorm,
	model.Query, model.Key, model.Value, model.Output, model.QueryBias, model.KeyBias, model.ValueBias, model.OutputBias,
	model.QueryNorm, model.KeyNorm, model.Sinks, model.QueryDown, model.QueryLatentNorm, model.KVDown, model.KVLatentNorm, model.KVUp,
	model.DenseGate, model.DenseUp, model.DenseDown, model.RouterWeight, model.RouterBias, model.SelectionBias,
	model.SharedGate, model.SharedUp, model.SharedDown, model.SharedScale,
	model.Gate, model.Up, model.Down, model.GateBias, model.UpBias, model.DownBias,
	model.MTPEmbeddingNorm, model.MTPHiddenNorm, model.MTPProjection, model.MTPFinalNorm,
}

// usualNames returns the names that the family could give to a parameter, with their numbers hidden.
// A tensor so named that is left over, such as a ninth expert of eight, contradicts the config.
func (s *source) usualNames() map[string]bool {
	usual, roles := map[string]bool{}, slices.Clone(commonRoles)
	for p := range s.spec.Params() {
		if !p.Role.OfExpert() && !slices.Contains(roles, p.Role) {
			roles = append(roles, p.Role)
		}
	}
	for _, role := range roles {
		usual[numbersHidden(s.names.Of(s.spec, model.Param{Role: role}))] = true
	}
	for _, name := range []string{gateUpName, downName} {
		usual[numbersHidden(s.names.ExpertModule(0)+name)] = true
	}
	return usual
}

var number = regexp.MustCompile(`\.\d+\.`)

func numbersHidden(name string) string { return number.ReplaceAllString(name, ".N.") }
