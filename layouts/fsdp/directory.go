package fsdp

import (
	"context"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
)

// A save is the directory that holds the weights, and what the trainer put around it.
type save struct {
	dir      layouts.Dir
	read     func(context.Context, layouts.Dir, *stateDict) error
	step     int
	omitted  []layouts.Omission
	warnings []string
}

var (
	// modelFolder is where accelerate and Automodel put the weights, and optimizerFolder their state.
	modelFolder     = regexp.MustCompile(`^(pytorch_model_fsdp_0|model)$`)
	optimizerFolder = regexp.MustCompile(`^(optimizer(_\d+)?|optim)$`)
	titanStep       = regexp.MustCompile(`^step-(\d+)$`)
	dataFile        = regexp.MustCompile(`^__\d+_\d+\.distcp$`)
	megatronFolder  = regexp.MustCompile(`^(iter_\d+|release|dist_ckpt)$`)
	megatronFile    = regexp.MustCompile(`^(metadata\.json|common\.pt|run_config\.yaml|latest_checkpointed_iteration\.txt|mp_rank_.*)$`)
	wholeModel      = regexp.MustCompile(`^(model\.safetensors|pytorch_model\.bin)(\.index\.json)?$`)
)

// find returns the save in dir or in one of its trainer's subdirectories, or nil.
func find(dir layouts.Dir) *save {
	names := list(dir)
	if names.has(wholeModel) {
		return nil // The trainer has exported it, or has saved into a model's directory.
	}
	if found := saveAmong(names, dir); found != nil {
		return found
	}
	for _, folder := range names.matching(modelFolder) {
		if found := saveAt(dir.Sub(folder)); found != nil {
			for _, state := range names.matching(optimizerFolder) {
				found.omitted = append(found.omitted, omission(omit.OptimizerState, state+"/", folderBytes(dir.Path(state))))
			}
			return found
		}
	}
	// torchtitan itself goes on from the highest step that was finished.
	var latest *save
	steps := names.matching(titanStep)
	for _, folder := range steps {
		if found := saveAt(dir.Sub(folder)); found != nil && found.dir.Has(dcp.MetadataName) && (latest == nil || found.step > latest.step) {
			latest = found
		}
	}
	if latest != nil && len(steps) > 1 {
		latest.warnings = []string{fmt.Sprintf("of %d steps, the latest that was finished is read: %s", len(steps), latest.dir.Path("."))}
	}
	return latest
}

func saveAt(dir layouts.Dir) *save { return saveAmong(list(dir), dir) }

// saveAmong is saveAt for a directory that has been listed already.
func saveAmong(names listing, dir layouts.Dir) *save {
	found, base := &save{dir: dir}, filepath.Base(dir.Path("."))
	switch {
	case names.has(verlFile):
		found.read = readRankFiles
	case names.has(safetensorsFile):
		found.read = readSafetensors
	case megatronFolder.MatchString(base) || names.has(megatronFile):
		return nil // Megatron has the same container.
	case dir.Has(dcp.MetadataName) || names.has(dataFile):
		found.read = readDCP
	default:
		return nil
	}
	if step := titanStep.FindStringSubmatch(base); step != nil {
		found.step, _ = strconv.Atoi(step[1])
	}
	return found
}

// A listing is the names in a directory, sorted. One that cannot be listed has none.
type listing []string

func list(dir layouts.Dir) listing { return store.Names(dir.Path(".")) }

func (l listing) has(pattern *regexp.Regexp) bool { return slices.ContainsFunc(l, pattern.MatchString) }

func (l listing) matching(pattern *regexp.Regexp) []string {
	return slices.DeleteFunc(slices.Clone(l), func(name string) bool { return !pattern.MatchString(name) })
}

func folderBytes(path string) (total int64) {
	_ = store.Walk(path, func(name string, _ fs.DirEntry) error { // what cannot be listed is not counted
		if info, err := store.Stat(store.Join(path, name)); err == nil && info.Mode().IsRegular() {
			total += info.Size()
		}
		return nil
	})
	return total
}
