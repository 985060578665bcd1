package megatron

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/optim"
	"github.com/moeckpt/moeckpt/shard"
)

// runOf returns the run_config.yaml of a source that Bridge saved, or nil.
func runOf(source *layouts.Checkpoint) *runConfig {
	if found := nativeOf(source); found != nil {
		return found.run
	}
	return nil
}

// prepareBridge settles the iteration, the layers' keys and the tower.
func prepareBridge(p *plan, target layouts.Target) (err error) {
	run := runOf(target.Source)
	family, name := bridgeFamilyOf(run, p.model.Config)
	if p.aside = p.model.Carried; run == nil {
		if err := p.model.Require(); err != nil {
			return err
		}
		if family.readOnly != "" {
			return p.layout.cannotHold(fmt.Errorf("%s; use --to hf and its own import", family.readOnly))
		}
		if p.dialect.Numbered = p.dialect.Numbered || family.numbered; family.numbered && strings.EqualFold(target.Dialect.LayerKeys, stackedKeys) {
			return fmt.Errorf("--layer-keys %s: Megatron-Bridge numbers the layers of %s", stackedKeys, name)
		}
	} else if source := target.Source; target.Dialect.LayerKeys == "" {
		p.dialect.Numbered = nativeOf(source).dialect.Numbered
	}
	// A run that was saved without its optimizer loses nothing, and so keeps its place.
	if source := target.Source; run != nil && target.Reshard && source.Optimizer == nil && !slices.ContainsFunc(source.Omitted, isOptimizer) {
		if p.keepsPlace = target.Dialect.Iteration == 0 || target.Dialect.Iteration == source.Iteration; p.keepsPlace {
			p.iteration = source.Iteration
		}
	}
	if family.tower == nil {
		return nil
	}
	if target.Training != nil {
		return errors.New("the training state of a tower is not carried; --weights-only leaves all of it behind")
	}
	if p.towers, p.aside, err = family.tower.place(p.model, towerHeads(run, p.model.Config)); err != nil {
		return p.layout.cannotHold(err)
	}
	return nil
}

func isOptimizer(o layouts.Omission) bool { return o.Optimizer }

// notOfBridge marks the warnings about what Megatron-LM's flags cannot say, and a provider can.
var notOfBridge = []string{"Megatron-Bridge can run", "provider for", "no flag gives this attention YaRN", "pretrain_gpt.py ignores", "so " + flagsFile}

// finishBridge adds the files that Bridge keeps beside the weights.
func finishBridge(p *plan, target layouts.Target, directory string, out *layouts.Output) error {
	run, err := p.runConfig(target.Source)
	if err != nil {
		return p.layout.cannotHold(err)
	}
	out.Files = append(out.Files, shard.TextFile(path.Join(directory, bridgeFile), run.text))
	for _, name := range []string{path.Join(directory, trainStateFile), latestStateFile} {
		file, err := p.trainState(name, nativeOf(target.Source))
		if err != nil {
			return err
		}
		out.Files = append(out.Files, file)
	}
	if target.Source != nil {
		for _, asset := range target.Source.Assets {
			if disk.IsTokenizerFile(asset.Path) {
				out.Files = append(out.Files, shard.CopiedFile(path.Join(directory, "tokenizer", asset.Path), asset.File))
			}
		}
	}
	if out.Aside = p.aside; len(p.towers) > 0 { // Megatron-LM's own scripts cannot load it.
		out.Files = slices.DeleteFunc(out.Files, func(f shard.File) bool { return f.Path == flagsFile })
	}
	out.Warnings = slices.DeleteFunc(out.Warnings, func(warning string) bool {
		return slices.ContainsFunc(notOfBridge, func(mark string) bool { return strings.Contains(warning, mark) })
	})
	if _, name := bridgeFamilyOf(nil, p.model.Config); runOf(target.Source) == nil {
		if _, mapped := bridgeFamilies[name]; !mapped {
			out.Warnings = append(out.Warnings, "Megatron-Bridge 0.7 has no mapping for this family: it builds the model from "+bridgeFile+", but cannot export it")
		}
	}
	return nil
}

// runConfig returns the source's file brought up to date, or else a new one.
func (p *plan) runConfig(source *layouts.Checkpoint) (*runConfig, error) {
	sections := p.runSections()
	if run := runOf(source); run != nil {
		model := p.placeSettings()
		if p.vocabRows == p.arch.Vocab && p.dialect.VocabMultiple == nativeOf(source).dialect.VocabMultiple {
			delete(model, "should_pad_vocab")
			delete(model, "make_vocab_size_divisible_by")
		}
		if len(p.arch.MTP) != len(source.Model.Spec.MTP) {
			model["mtp_num_layers"] = args.If(len(p.arch.MTP) > 0, len(p.arch.MTP))
			for _, key := range []string{"mtp_layer_types", "mtp_sliding_windows"} {
				if run.provider[key] != nil {
					model[key] = p.settings.Values[key]
				}
			}
		}
		if p.dialect.Numbered != nativeOf(source).dialect.Numbered {
			model["moe_layer_freq"], model["hetereogenous_dist_checkpoint"] = p.settings.Values["moe_layer_freq"], p.dialect.Numbered
		}
		if p.dialect.TE != nativeOf(source).dialect.TE {
			model["transformer_impl"] = p.settings.Values["transformer_impl"]
		}
		// These two would refuse a grid without expert parallelism.
		if run.provider["overlap_moe_expert_parallel_comm"] == true && p.grid.EP == 1 {
			model["overlap_moe_expert_parallel_comm"], model["delay_wgrad_compute"] = false, false
		}
		if run.provider["sequence_parallel"] == true && p.grid.TP > 1 {
			delete(model, "sequence_parallel")
		}
		if p.dtype() == dtypeOf(source.Model) { // The run's precision is its own choice.
			for _, key := range []string{"bf16", "fp16", "params_dtype", "autocast_dtype"} {
				delete(model, key)
			}
		}
		sections["model"] = model
		return run.with(sections)
	}
	family, _ := bridgeFamilyOf(nil, p.model.Config)
	sections["model"] = p.providerSettings(family)
	empty := &runConfig{file: "its " + bridgeFile, text: []byte("_target_: megatron.bridge.training.config.ConfigContainer\n")}
	run, err := empty.with(sections)
	if err != nil {
		return nil, err
	}
	a := run.args()
	a.Values[keyPositions] = a.Values["seq_length"]
	return run, p.readBack(a)
}

// runKeys lists, by section, the args of a run that its training state depends on.
var runKeys = map[string]string{
	"train": "global_batch_size rampup_batch_size train_iters train_samples",
	"scheduler": `lr_decay_style lr_decay_iters lr_decay_samples lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples lr_warmup_iters
		lr_warmup_samples lr_warmup_fraction lr_warmup_init weight_decay_incr_style start_weight_decay end_weight_decay`,
	"optimizer": `use_distributed_optimizer lr min_lr decoupled_lr decoupled_min_lr weight_decay apply_wd_to_qk_layernorm adam_beta1 adam_beta2
		adam_eps clip_grad loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis`,
	"ddp": "use_distributed_optimizer overlap_grad_reduce ddp_bucket_size ddp_num_buckets accumulate_allreduce_grads_in_fp32",
	"rng": "seed",
}

// runSections say what the checkpoint holds besides the weights. Bridge asks for no more than that.
func (p *plan) runSections() map[string]settings {
	sections := map[string]settings{"checkpoint": {"ckpt_format": "torch_dist", "save_optim": p.optimizer != nil, "save_rng": false}}
	if p.optimizer == nil {
		return sections
	}
	sections["checkpoint"]["dist_ckpt_optim_fully_reshardable"] = p.optimizer.Form == optim.Named
	for name, keys := range runKeys {
		sections[name] = settings{}
		for key := range strings.FieldsSeq(keys) {
			if value, ok := p.settings.Values[key]; ok && bridgeRunNames[key] != "" {
				sections[name][bridgeRunNames[key]] = value
			} else if ok {
				sections[name][key] = value
			}
		}
	}
	return sections
}
