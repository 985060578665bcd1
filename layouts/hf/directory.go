package hf

import (
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
)

// This file decides, from their names, what the files of a model directory are.

const (
	// templateFolder is the only subdirectory that transformers reads.
	templateFolder = "additional_chat_templates"
	maxAssetSize   = 256 << 20
)

var (
	weightExtensions = []string{".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".npz", ".distcp"}
	// strayPrefixes begin the names of weight files that lie beside a model and are no shard of it.
	strayPrefixes = []string{"consolidated.", "consolidated-", "expected.", "adapter_", "optimizer"}
	numberedShard = regexp.MustCompile(`-\d+-of-(\d+)\.`)
)

// listing holds the names in a directory, bar hidden ones and moeckpt's own.
type listing struct{ files, folders []string }

func list(dir layouts.Dir) (listing, error) {
	var found listing
	entries, err := dir.List(".")
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, ".") || name == "moeckpt" || name == "moeckpt.json" {
			continue
		}
		if info, err := dir.Stat(name); err == nil && info.IsDir() {
			found.folders = append(found.folders, name)
		} else {
			found.files = append(found.files, name)
		}
	}
	return found, err
}

func (l listing) matching(test func(name string) bool) []string {
	return slices.DeleteFunc(slices.Clone(l.files), func(name string) bool { return !test(name) })
}

func isSafetensors(name string) bool { return strings.EqualFold(path.Ext(name), ".safetensors") }

func isTorchShard(name string) bool {
	return strings.HasPrefix(name, "pytorch_model") && strings.HasSuffix(name, ".bin")
}

func isStray(name string) bool {
	return slices.ContainsFunc(strayPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func isWeights(name string) bool {
	return slices.Contains(weightExtensions, strings.ToLower(path.Ext(strings.TrimSuffix(name, indexSuffix))))
}

func looksPublished(name string) bool {
	name = strings.TrimSuffix(name, indexSuffix)
	return isSafetensors(name) || isTorchShard(name) || strings.HasPrefix(name, "adapter_") || strings.HasSuffix(name, ".gguf")
}

// chooseWeights returns the files that hold the model: one file, an index or shards, in transformers' order.
func chooseWeights(dir layouts.Dir) ([]string, error) {
	found, err := list(dir)
	if err != nil {
		return nil, err
	}
	named := func(want string) func(string) bool { return func(name string) bool { return name == want } }
	for _, test := range []func(string) bool{
		named(singleFile),
		named(indexFile),
		func(name string) bool { return isSafetensors(name) && !isStray(name) },
		named("pytorch_model.bin"),
		named("pytorch_model.bin" + indexSuffix),
		isTorchShard,
	} {
		if files := found.matching(test); len(files) > 0 {
			return files, checkShardCount(dir, files)
		}
	}
	return nil, noWeights(dir, found)
}

// checkShardCount fails if there are fewer shards than their names say. One more is fine: some count from 0.
func checkShardCount(dir layouts.Dir, files []string) error {
	for _, name := range files {
		if match := numberedShard.FindStringSubmatch(name); match != nil {
			if count, _ := strconv.Atoi(match[1]); len(files) < count {
				return fmt.Errorf("%s: is one of %d shards, but only %d are here; download the rest", dir.Path(name), count, len(files))
			}
		}
	}
	return nil
}

func noWeights(dir layouts.Dir, found listing) error {
	for _, name := range found.files {
		switch {
		case strings.HasPrefix(name, "adapter_"):
			return lora.NoModel(dir.Path("."), name)
		case strings.HasSuffix(name, ".gguf"):
			return fmt.Errorf("%s: is a GGUF file, which cannot be read; use the model's original checkpoint", dir.Path(name))
		}
	}
	if others := found.matching(isWeights); len(others) > 0 {
		return fmt.Errorf("%s: has no %s, shards or pytorch_model.bin; to read %s, name that file itself", dir.Path("."), singleFile, others[0])
	}
	return fmt.Errorf("%s: has no weights: no *.safetensors or pytorch_model*.bin; was the download cut short?", dir.Path("."))
}

// Assets returns the files that travel with the model in dir: its tokenizer, chat templates,
// generation config, code and the like. That is everything but its config and weights.
func Assets(dir layouts.Dir) ([]layouts.Asset, error) {
	assets, _, err := sortFiles(dir, nil)
	return assets, err
}

// sortFiles divides what dir has besides its config and the files in use into assets and omissions.
func sortFiles(dir layouts.Dir, used []string) (assets []layouts.Asset, omitted []layouts.Omission, err error) {
	found, err := list(dir)
	if err != nil {
		return nil, nil, err
	}
	for _, folder := range found.folders {
		if folder == templateFolder {
			templates, err := list(dir.Sub(folder))
			if err != nil {
				return nil, nil, err
			}
			for _, name := range templates.files {
				found.files = append(found.files, path.Join(folder, name))
			}
		} else if !slices.ContainsFunc(used, func(name string) bool { return strings.HasPrefix(name, folder+"/") }) {
			omitted = append(omitted, layouts.Omission{Rule: "folder beside the model", Name: folder + "/", Bytes: folderSize(dir.Path(folder))})
		}
	}
	for _, name := range found.files {
		if name == configFile || slices.Contains(used, name) {
			continue
		}
		if omission, leave := omissionOf(dir, name); leave {
			omitted = append(omitted, omission)
			continue
		}
		file, err := dir.Open(name)
		if err != nil {
			return nil, nil, err
		}
		assets = append(assets, layouts.Asset{Path: name, File: file})
	}
	return assets, omitted, nil
}

// omissionOf reports whether a file is to be left behind, and why.
func omissionOf(dir layouts.Dir, name string) (layouts.Omission, bool) {
	info, err := dir.Stat(name)
	if err != nil || !info.Mode().IsRegular() {
		return layouts.Omission{Rule: "broken link or special file", Name: name}, true
	}
	omission := layouts.Omission{Name: name, Bytes: info.Size()}
	switch {
	case isWeights(name) && strings.HasPrefix(name, "optimizer"):
		omission.Rule, omission.Optimizer = omit.OptimizerState, true
	case name == "latest_checkpointed_iteration.txt": // A copy of it would make the output look like Megatron's.
		omission.Rule = omit.TrainingState
	case isWeights(name):
		omission.Rule = "other weight file"
	case isWeights(strings.TrimSuffix(name, path.Ext(name))):
		omission.Rule = "backup or unfinished download of a weight file"
	case info.Size() > maxAssetSize:
		omission.Rule = "large file beside the model"
	}
	return omission, omission.Rule != ""
}

// folderSize adds up the files directly in a folder. It goes no deeper, as the folder may be anything.
func folderSize(folder string) (size int64) {
	entries, _ := store.List(folder)
	for _, entry := range entries {
		if info, err := store.Stat(store.Join(folder, entry.Name())); err == nil && info.Mode()&fs.ModeType == 0 {
			size += info.Size()
		}
	}
	return size
}
