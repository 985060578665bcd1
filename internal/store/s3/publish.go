package s3

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"slices"
	"strings"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
	"github.com/moeckpt/moeckpt/internal/workers"
)

const (
	publicationRecord = "publish.json"
	// copiesDir holds the records of the uploads by which large held files reach their final keys.
	copiesDir = "copies/"
)

// A publication is the record of how far publishing has come.
type publication struct {
	header
	// Token marks the files that are copied out of the staging.
	Token  string `json:"token"`
	Marker string `json:"marker"`
	// Cleared says that the old output is gone, and Done that the new one is whole.
	Cleared bool `json:"cleared"`
	Done    bool `json:"done"`
}

// Publish removes the old output, completes the uploads, has the result verified, and then adds the
// files that waited in the staging. The marker is last, whichever way it comes.
func (s *sink) Publish(p store.Publication) error {
	record, err := load[publication](s, publicationRecord)
	if err = cmp.Or(err, s.usable()); err != nil {
		return err
	}
	record = cmp.Or(record, &publication{header: current, Token: rand.Text(), Marker: p.Marker})
	if !record.Cleared {
		if err := s.clear(p, record); err != nil {
			return err
		}
	}
	if !record.Done {
		if err := s.show(p, record.Token); err != nil {
			return err
		}
		record.Done = true
		if err := s.saveJSON(publicationRecord, record); err != nil {
			return err
		}
	}
	return s.Save(store.RunRecord, nil)
}

// clear removes the old output: its marker first, and last its manifest, which says what else is ours to remove.
func (s *sink) clear(p store.Publication, record *publication) error {
	// What appears after this listing has not been checked, and so is not removed.
	old, err := s.filesBelow(s.dst)
	if err != nil {
		return err
	}
	s.recent.forget()
	marker, err := p.CheckOld("")
	if err != nil {
		return err
	}
	var first, middle, last []string
	for name := range old {
		switch top, _, _ := strings.Cut(name, "/"); {
		case store.Bystander(top):
		case name == marker:
			first = append(first, s.final(name))
		case name == manifest.Name:
			last = append(last, s.final(name))
		default:
			middle = append(middle, s.final(name))
		}
	}
	if len(first)+len(middle)+len(last) > 0 {
		err = s.saveJSON(publicationRecord, record)
	}
	for _, paths := range [][]string{first, middle, last} {
		if err == nil {
			err = s.remove(paths...)
		}
	}
	if err != nil {
		return err
	}
	record.Cleared = true
	return s.saveJSON(publicationRecord, record)
}

func (s *sink) show(p store.Publication, token string) error {
	records, err := s.filesBelow(s.Staging())
	if err != nil {
		return err
	}
	uploads, err := s.loadUploads(records, uploadsDir)
	if err != nil {
		return err
	}
	v, waiting := &view{store.Tree{}, map[string]string{}}, within(records, store.DataDir+"/")
	placeMarker := func() error { return nil }
	uploads = slices.DeleteFunc(uploads, func(u *upload) bool {
		bare := u.Name == p.Marker && !u.Held
		if bare {
			placeMarker = func() error { return s.complete(u) }
		}
		return bare
	})
	for _, u := range uploads {
		if v.add(u.Name, u.Size, s.target(u)); u.Held {
			waiting[u.Name] = u.Size
		}
	}
	for name, size := range waiting {
		v.add(name, size, s.staged(name))
	}
	if size, held := waiting[p.Marker]; held {
		placeMarker = func() error { return s.place(p.Marker, size, token) }
		delete(waiting, p.Marker)
	}
	return store.InOrder(
		func() error { return each(uploads, s.complete) },
		func() error { return s.showing(s.record(store.DataDir), v, p.Verify) },
		s.usable,
		func() error {
			return each(slices.Collect(maps.Keys(waiting)), func(name string) error { return s.place(name, waiting[name], token) })
		},
		placeMarker,
	)
}

// within returns the files whose names have a prefix, without it.
func within(files map[string]int64, prefix string) map[string]int64 {
	found := map[string]int64{}
	for name, size := range files {
		if name, ok := strings.CutPrefix(name, prefix); ok {
			found[name] = size
		}
	}
	return found
}

// loadUploads returns the uploads that are recorded in a directory of the staging. With errDamaged, it returns the others.
func (s *sink) loadUploads(records map[string]int64, dir string) ([]*upload, error) {
	names := slices.Collect(maps.Keys(within(records, dir)))
	uploads, errs := make([]*upload, len(names)), make([]error, len(names))
	err := workers.Each(context.Background(), store.InFlight, len(names), func(i int) error {
		uploads[i], errs[i] = load[upload](s, dir+names[i])
		return unlessDamaged(errs[i])
	})
	return slices.DeleteFunc(uploads, func(u *upload) bool { return u == nil }), cmp.Or(err, cmp.Or(errs...))
}

func unlessDamaged(err error) error {
	if errors.Is(err, errDamaged) {
		return nil
	}
	return err
}

// place copies a file from the staging to its final key, unless it is there already.
func (s *sink) place(name string, size int64, token string) error {
	if size > s.PartSize(0) {
		return s.copyLarge(name, size, token)
	}
	data, err := s.ReadFile(s.staged(name), size)
	if err == nil {
		_, err = s.put(s.final(name), data, sdk.PutObjectInput{IfNoneMatch: new("*"), Metadata: map[string]string{tokenKey: token}})
	}
	if errors.Is(err, errCondition) {
		return s.confirm(s.final(name), token)
	}
	return err
}

// copyLarge has the server copy a file, in parts, since one request copies at most 5 GB.
func (s *sink) copyLarge(name string, size int64, token string) error {
	if ours, err := s.made(s.final(name), token); ours || unlessMissing(err) != nil {
		return err
	}
	u := &upload{current, "", name, size, max(s.PartSize(size), 8*s.PartSize(0)), false, token}
	if err := s.begin(copiesDir+name, u); err != nil {
		return err
	}
	bucket, key := split(s.staged(name))
	source := strings.ReplaceAll((&url.URL{Path: bucket + "/" + key}).EscapedPath(), "+", "%2B")
	err := workers.Each(context.Background(), store.InFlight, u.partCount(), func(i int) error {
		start := int64(i) * u.PartBytes
		return s.do(s.final(name), func(r request) error {
			_, err := r.UploadPartCopy(r.ctx, &sdk.UploadPartCopyInput{
				Bucket: r.bucket, Key: r.key, UploadId: &u.ID, PartNumber: new(int32(i + 1)),
				CopySource: &source, CopySourceRange: new(fmt.Sprintf("bytes=%d-%d", start, min(start+u.PartBytes, size)-1)),
			})
			return err
		})
	})
	if err != nil {
		return err
	}
	return s.complete(u)
}

// made reports whether an object carries a token.
func (s *sink) made(path, token string) (bool, error) {
	_, found, err := s.head(path)
	return err == nil && found == token && token != "", err
}

// confirm settles a write that was refused: an earlier attempt or process of this run may have done it.
func (s *sink) confirm(path, token string) error {
	switch ours, err := s.made(path, token); {
	case errors.Is(err, fs.ErrNotExist):
		return web.Failure(path, "its upload has gone, as by a lifecycle rule of the bucket; start again with --overwrite in place of --resume")
	case err != nil || ours:
		return err
	}
	return errkind.Errorf(store.ErrExists, "%s was written by somebody else during the run, so it is never replaced; move it", path)
}

// withdraw aborts the uploads of an output that was not published, and removes what it has put at final keys.
func (s *sink) withdraw(records map[string]int64) error {
	record, err := load[publication](s, publicationRecord)
	if err = unlessDamaged(err); err != nil || record != nil && record.Done {
		return err
	}
	uploads, errUploads := s.loadUploads(records, uploadsDir)
	copies, errCopies := s.loadUploads(records, copiesDir)
	if err := cmp.Or(unlessDamaged(errUploads), unlessDamaged(errCopies)); err != nil {
		return err
	}
	if record != nil {
		tokens := map[string]string{}
		for name := range within(records, store.DataDir+"/") {
			tokens[name] = record.Token
		}
		for _, u := range uploads {
			if !u.Held {
				tokens[u.Name] = u.Token
			}
		}
		removeOurs := func(name string) error {
			if ours, err := s.made(s.final(name), tokens[name]); !ours {
				return unlessMissing(err)
			}
			return s.remove(s.final(name))
		}
		if tokens[record.Marker] != "" {
			err = removeOurs(record.Marker)
		}
		if err == nil {
			err = each(slices.Collect(maps.Keys(tokens)), removeOurs)
		}
	}
	if err != nil {
		return err
	}
	return each(append(uploads, copies...), s.abort)
}
